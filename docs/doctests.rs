//! Compiles the code in the manual as doctests.
