"""More than one process: workers, Ray and replicas."""
