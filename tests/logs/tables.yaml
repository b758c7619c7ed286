# Logs written for these tests, with model-labelled truths. `ambiguous` marks those for which a doubt is right.

- name: columns with spaces in their names
  metric: {name: val_loss, goal: minimize, summary: last}
  score: 0.44
  curve: [0.61, 0.44]
  log: |
    Epoch   Train Loss   Val Loss   Val Acc (%)
        1       0.8100     0.6100         71.20
        2       0.5200     0.4400         82.90

- name: single spaces
  metric: {name: val_acc, goal: maximize, summary: last}
  score: 0.829
  log: |
    Epoch Train Loss Val Loss Val Acc
    1 0.81 0.61 0.712
    2 0.52 0.44 0.829

- name: ruled
  metric: {name: val_acc, goal: maximize, summary: best}
  score: 82.9
  log: |
    +-------+------------+----------+---------+
    | Epoch | Train loss | Val loss | Val acc |
    +-------+------------+----------+---------+
    |   1   |   0.8100   |  0.6100  |  82.9%  |
    |   2   |   0.5200   |  0.6400  |  80.1%  |
    +-------+------------+----------+---------+

- name: rich table
  metric: {name: val_loss, goal: minimize, summary: last}
  score: 0.44
  length: 2
  log: |
    ┏━━━━━━━┳━━━━━━━━━━━━┳━━━━━━━━━━┓
    ┃ epoch ┃ train_loss ┃ val_loss ┃
    ┡━━━━━━━╇━━━━━━━━━━━━╇━━━━━━━━━━┩
    │ 1/2   │ 0.81       │ 0.61     │
    │ 2/2   │ 0.52       │ 0.44     │
    └───────┴────────────┴──────────┘

- name: comma separated
  metric: {name: val_loss, goal: minimize, summary: last}
  score: 0.44
  curve: [0.61, 0.44]
  log: |
    epoch,train_loss,val_loss,lr
    1,0.81,0.61,0.001
    2,0.52,0.44,0.001

- name: data frame
  metric: {name: val_loss, goal: minimize, summary: best}
  score: 0.44
  log: |2
       epoch  train_loss  val_loss
    0      1        0.81      0.61
    1      2        0.52      0.44
    2      3        0.31      0.49

- name: rows are splits
  metric: {name: val_acc, goal: maximize, summary: last}
  score: 0.829
  log: |
    split   loss    acc
    train   0.310   0.951
    val     0.440   0.829
    test    0.470   0.811

- name: columns are splits
  metric: {name: val_loss, goal: minimize, summary: last}
  score: 0.44
  log: |
    metric     train    val
    loss       0.310    0.440
    accuracy   0.951    0.829

- name: rows with gaps
  metric: {name: val_loss, goal: minimize, summary: last}
  score: 0.44
  curve: [0.61, 0.44]
  log: |2
     step | train_loss | val_loss
      100 |      0.910 |        -
      200 |      0.710 |    0.610
      300 |      0.550 |        -
      400 |      0.410 |    0.440

- name: nan in a table
  metric: {name: val_loss, goal: minimize, summary: last}
  score: .nan
  log: |
    epoch  train_loss  val_loss
    1      0.81        0.61
    2      nan         nan

- name: rows that do not fit
  metric: {name: val_loss, goal: minimize, summary: last}
  score: 0.44
  ambiguous: true
  log: |
    epoch train_loss val_loss
    1 0.81 0.61 0.001 12.0
    2 0.52 0.44 0.001 11.8

- name: logged table
  metric: {name: val_loss, goal: minimize, summary: last}
  score: 0.44
  log: |
    2025-03-02 10:00:01,123 INFO epoch  train_loss  val_loss
    2025-03-02 10:00:05,123 INFO     1      0.8100    0.6100
    2025-03-02 10:00:09,123 INFO     2      0.5200    0.4400

- name: dotted leaders
  metric: {name: val_loss, goal: minimize, summary: last}
  score: 0.44
  log: |
    train loss ........ 0.31
    val loss .......... 0.44
