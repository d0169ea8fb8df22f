from tests.llm.test_live import running_ollama

__all__ = ["running_ollama"]  # It skips these tests where the model is not running.
