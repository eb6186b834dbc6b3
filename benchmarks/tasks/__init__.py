"""Seven kinds of model in int8, against themselves in float32."""
