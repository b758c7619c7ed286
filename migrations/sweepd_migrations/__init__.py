"""The Alembic migrations, which the server applies as it starts."""
