//! One case, as `peers/onnx_cases.py` prints it.

use serde_json::Value;
use stepscope::prelude::*;

use crate::inputs::DTYPES;

pub struct Node {
    pub name: String,
    pub op: String,
    pub inputs: Vec<Option<Tensor>>,
    pub outputs: Vec<Tensor>,
    attributes: Value,
}

/// Our results from a node, its first input and all its inputs, unless it uses an option that we lack.
pub type Translation = for<'s> fn(&Node, &Var<'s>, &[Option<Var<'s>>]) -> Option<Vec<Var<'s>>>;

/// `"Op" => |node, x, y| results;` for each op, where `y(n)` is input `n` if there is one.
macro_rules! translations {
    ($($op:literal => |$node:pat_param, $x:pat_param $(, $y:ident)?| $results:expr;)*) => {
        pub const OPS: &[(&str, super::Translation)] = &[$(($op, |$node, $x, _inputs| {
            $(let $y = |position: usize| _inputs.get(position).cloned().flatten();)?
            Some(super::node::Results::list($results))
        })),*];
    };
}
pub(super) use translations;

pub trait Results<'s> {
    fn list(self) -> Vec<Var<'s>>;
}

impl<'s> Results<'s> for Var<'s> {
    fn list(self) -> Vec<Var<'s>> {
        vec![self]
    }
}

impl<'s> Results<'s> for Vec<Var<'s>> {
    fn list(self) -> Vec<Var<'s>> {
        self
    }
}

fn decode(tensor: &Value) -> Option<Tensor> {
    let dtype = DTYPES
        .into_iter()
        .find(|dtype| tensor["dtype"] == dtype.to_string())?;
    let shape: Vec<usize> = serde_json::from_value(tensor["shape"].clone()).unwrap();
    let number = |text: &Value| text.as_str().unwrap().parse::<f64>().unwrap();
    let values = tensor["values"].as_array()?.iter().map(number);
    Some(Tensor::from_vec(values.collect(), shape).to_dtype(dtype))
}

impl Node {
    pub fn parse(line: &str) -> Node {
        let case: Value = serde_json::from_str(line).unwrap();
        let tensors = |key: &str| case[key].as_array().unwrap().iter().map(decode);
        Node {
            name: case["name"].as_str().unwrap().into(),
            op: case["op"].as_str().unwrap().into(),
            inputs: tensors("inputs").collect(),
            outputs: tensors("outputs").flatten().collect(),
            attributes: case["attributes"].clone(),
        }
    }

    pub fn int(&self, name: &str, default: i64) -> i64 {
        self.attributes[name].as_i64().unwrap_or(default)
    }

    pub fn flag(&self, name: &str) -> bool {
        self.int(name, 0) != 0
    }

    pub fn float(&self, name: &str, default: f64) -> f64 {
        self.attributes[name].as_f64().unwrap_or(default)
    }

    pub fn text<'a>(&'a self, name: &str, default: &'a str) -> &'a str {
        self.attributes[name].as_str().unwrap_or(default)
    }

    pub fn ints(&self, name: &str) -> Option<Vec<i64>> {
        serde_json::from_value(self.attributes[name].clone()).ok()
    }

    /// The elements of an input, if it is given.
    pub fn list(&self, input: usize) -> Option<Vec<i64>> {
        Some(
            self.inputs
                .get(input)?
                .as_ref()?
                .to_dtype(DType::I64)
                .to_vec()
                .unwrap(),
        )
    }

    pub fn sizes(&self, input: usize) -> Option<Vec<usize>> {
        Some(
            self.list(input)?
                .into_iter()
                .map(|size| size as usize)
                .collect(),
        )
    }

    /// Skips the case if it sets any of these attributes.
    pub fn without(&self, names: &[&str]) -> Option<&Node> {
        let is_unset = |name: &&str| self.attributes[name].is_null() || self.attributes[name] == 0;
        names.iter().all(is_unset).then_some(self)
    }
}
