"""A guardrail that needs no model: an answer's figures, URLs and quotations must have a source."""

from crewai_py.grounding.guardrail import grounded as grounded
