clerk:
  role: Stock clerk
  goal: >
    Say how many {product} are left,
    and never guess.
  llm: model
  tools: [stock]
  max_iter: 5

writer:
  role: Copywriter
  goal: "Sell {product}: briefly, and truthfully."
  llm: model
  allow_delegation: false
