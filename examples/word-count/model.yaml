name: word-count
options:
  shortest: 1
examples:
  - input: to be or not to be
    output: {words: 6}
