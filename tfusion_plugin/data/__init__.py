"""Input data: manifests, images, videos, timestamps, samplers and the simulator."""
