//! Every op and layer, against finite differences, wider arithmetic, PyTorch and ONNX.

#[macro_use]
#[path = "../common/mod.rs"]
mod common;

mod cases;
mod derivatives;
mod inputs;
mod mistakes;
mod pytorch;
mod sampling;
