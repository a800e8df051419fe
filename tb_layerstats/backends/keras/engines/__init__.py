"""What differs between the frameworks that Keras runs on."""
