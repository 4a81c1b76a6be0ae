# Decode with the model's own VAE, which model.vae describes.
{}
