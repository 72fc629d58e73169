"""The tables and charts that the views of training and counting show."""
