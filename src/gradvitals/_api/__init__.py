"""The functions of the front door that pick an adapter by what they are handed."""
