"""From videos and streams to identities: detection, tracking and annotated video."""
