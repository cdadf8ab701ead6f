"""The tables of this process: how operators find them, and what a fork does to them."""
