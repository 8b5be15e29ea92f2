full_version = "3.3.1"
cuda_version = "12.6"
commit = "0123456789abcdef"
