"""The data of tasks: labelled texts, tagged words, questions and matching texts, and how predictions are measured."""
