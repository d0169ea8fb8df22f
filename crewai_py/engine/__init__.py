"""One task, from its prompt through turns, tools and checks to its published output."""
