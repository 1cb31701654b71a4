"""From texts and images to features: image sets, pretrained models and their inference."""
