"""The Open Inference Protocol over gRPC. It is imported only with a `grpc_port`, as it needs an extra."""
