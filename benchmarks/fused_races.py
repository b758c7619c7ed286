"""The races of races.py, with `fuse: auto` in each sweep file. It takes the same arguments."""

from races import main

if __name__ == "__main__":
    main(fuse="auto")
