"""CrewAI's flows.

base          the class `Flow`
run           one kickoff, with or without a journal: start here
graph         the steps, as a graph of the core's
order         which steps run next
state         making the state, and putting inputs into it
context       context variables, and events
persistence   `@persist` and its stores
feedback      `@human_feedback`, `ask()` and their providers
pending       a flow that waits for feedback
conversation  a flow that answers one message with each kickoff
messages      the messages in its state
models        what the flow itself asks of a model
definition    a flow as data: the format, and its checks
declared      from that data to a flow, and back
actions       what a declared step does
expressions   `${...}` in that data; `cel_syntax` reads the language, and `cel` evaluates it
diagram       the steps, for the core to draw
"""
