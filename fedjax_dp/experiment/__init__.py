"""What each public function does, from a config to files and a result."""
