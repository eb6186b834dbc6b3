"""The methods: tensors in, `QuantizedWeight` out. They know no model, file or device."""
