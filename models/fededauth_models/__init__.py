"""Image reading, the ViT encoder and the ResNet-18 classifier. Only some modules need torch."""
