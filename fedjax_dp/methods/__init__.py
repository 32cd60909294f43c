"""What a user computes, and what the server does with the mean. `registry` lists the methods."""
