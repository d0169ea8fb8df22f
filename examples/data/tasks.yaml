count:
  description: How many {product} are left?
  expected_output: One sentence with the number.
  agent: clerk

advertise:
  description: |
    Write an advertisement for our {product}.
    - Say how many are left.
    - Keep it under 20 words.
  expected_output: The advertisement alone.
  agent: writer
  context:
    - count
