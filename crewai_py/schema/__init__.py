"""JSON Schema 2020-12, and the way from Python types to JSON and back."""

from crewai_py.schema.encoding import to_json
from crewai_py.schema.problems import InvalidValue
from crewai_py.schema.shape import Shape
from crewai_py.schema.validator import validate

__all__ = ["InvalidValue", "Shape", "to_json", "validate"]
