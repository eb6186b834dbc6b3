"""An imported GPTQ model beside one of our own."""
