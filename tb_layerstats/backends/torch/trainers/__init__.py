"""The callbacks for Lightning and Transformers."""
