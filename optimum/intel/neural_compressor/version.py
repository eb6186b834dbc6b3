# diffusers may take this for the version of optimum-quanto, and turns that off if it is below 0.2.6.
__version__ = "0.3.0"
