"""A conversation remembers its turns. Set MODEL to use a real model.

Name an image file to ask about that too; a real model must be able to see.
"""

import os
import sys

from crewai_py import Agent, Conversation
from crewai_py.testing import MockLLM

llm = os.environ.get("MODEL") or MockLLM(["Hello, Ann.", "Your name is Ann.", "I am a mock."])
chat = Conversation(Agent("Host", "Answer in one sentence", llm=llm))

chat.send("Hello, my name is Ann.")
chat.send("What is my name?")
if images := sys.argv[1:]:
    chat.send("What is in this picture?", images=images)

for message in chat.messages:
    print(f"{message.role}: {message.content}")
