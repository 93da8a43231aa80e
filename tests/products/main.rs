//! What the compiler folds into products, attention and norms: the results against the same sums
//! written with no product, and the work that is left.

#[macro_use]
#[path = "../common/mod.rs"]
mod common;

mod attention;
mod biases;
mod epilogues;
mod experts;
mod factors;
mod harness;
mod masks;
mod recurrences;
