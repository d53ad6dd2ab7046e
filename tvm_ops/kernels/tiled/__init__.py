"""What pooling and local response normalisation share: stages over the tiles of a volume."""
