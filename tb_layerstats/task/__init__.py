"""The study of the task: the data, the outputs and the loss, and the summaries stored of them."""
