"""The formats in which model families write tool calls, a file for each kind of syntax."""
