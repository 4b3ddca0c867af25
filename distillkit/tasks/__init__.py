"""What a model is for, and so how its data is split and how it is scored."""
