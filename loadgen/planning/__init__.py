"""Capacity plans. The folder is not called `plan`, since `loadgen.plan` is the public function."""
