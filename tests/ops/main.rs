//! Every op and layer, against finite differences, wider arithmetic, PyTorch and ONNX.

#[macro_use]
#[path = "../common/mod.rs"]
mod common;

mod cases;
mod custom;
mod derivatives;
mod extremes;
mod geometries;
mod inputs;
mod layers;
mod mistakes;
mod onnx;
mod printing;
mod pytorch;
mod pytorch_layers;
mod ranges;
mod sampling;
