"""Our estimators timed beside their peers:  python -m benchmarks --help"""
