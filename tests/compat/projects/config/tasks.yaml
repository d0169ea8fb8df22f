research:
  description: >
    <research> Find <<{count} facts on {topic}>>
    in the {year}s.
  expected_output: A list.
  agent: researcher
headline:
  description: <headline> Sum it up as <<{"topic"}>> and <<{{topic}}>>.
  expected_output: One line.
  agent: writer
  context: [research]
  output_file: out/{topic}.md
draft:
  description: <draft> Write an article.
  expected_output: A page.
  agent: writer
  markdown: true
aside:
  description: <aside> Say hello.
  expected_output: A word.
  agent: writer
  context:
