//! An ML Program as data, whether it came from a protobuf or from text.

pub(crate) mod blob;
mod part;
pub(crate) mod proto;
pub(crate) mod text;

use std::fmt;

use tokenmill_core::{Bytes, Result, ensure, error};

use crate::view::checked_count;
pub(crate) use part::Part;

/// The highest rank that is read. Core ML itself stops at 5, and palettes add two.
const MAX_RANK: usize = 8;

/// How an element type is written in each of Core ML's formats.
struct ScalarInfo {
    scalar: Scalar,
    /// Its name in MIL text.
    name: &'static str,
    bits: usize,
    /// Its number in protobufs.
    proto_id: i32,
    /// Its number in weight files.
    blob_id: u32,
}

macro_rules! scalars {
    ($($variant:ident: $name:literal, $bits:literal, $proto:literal, $blob:literal;)+) => {
        /// The type of an element.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Scalar { $($variant,)+ }

        impl Scalar {
            /// Every type, in the order of the discriminants.
            const ALL: &[ScalarInfo] = &[$(
                ScalarInfo { scalar: Self::$variant, name: $name, bits: $bits, proto_id: $proto, blob_id: $blob },
            )+];
        }
    };
}

scalars! {
    Bool: "bool", 8, 1, 3;
    Text: "string", 0, 2, 0;
    F16: "fp16", 16, 10, 1;
    F32: "fp32", 32, 11, 2;
    F64: "fp64", 64, 12, 0;
    Bf16: "bf16", 16, 13, 5;
    I4: "int4", 4, 25, 8;
    I8: "int8", 8, 21, 4;
    I16: "int16", 16, 22, 6;
    I32: "int32", 32, 23, 14;
    I64: "int64", 64, 24, 0;
    U1: "uint1", 1, 37, 9;
    U2: "uint2", 2, 36, 10;
    U3: "uint3", 3, 39, 12;
    U4: "uint4", 4, 35, 11;
    U6: "uint6", 6, 38, 13;
    U8: "uint8", 8, 31, 3;
    U16: "uint16", 16, 32, 7;
    U32: "uint32", 32, 33, 15;
    U64: "uint64", 64, 34, 0;
    // Lists, dictionaries and 8-bit floats.
    Other: "other", 0, 0, 0;
}

impl Scalar {
    pub fn named(name: &str) -> Self {
        Self::ALL.iter().find(|entry| entry.name == name).map_or(Self::Other, |entry| entry.scalar)
    }

    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].name
    }

    pub fn bits(self) -> usize {
        Self::ALL[self as usize].bits
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::F32 | Self::F64 | Self::Bf16)
    }
}

/// The declared type of a value. A length that is only known at run time is `None`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Type {
    pub scalar: Scalar,
    pub shape: Vec<Option<usize>>,
    pub is_state: bool,
}

impl Type {
    const OTHER: Self = Self { scalar: Scalar::Other, shape: Vec::new(), is_state: false };

    fn tensor(scalar: Scalar, shape: Vec<Option<usize>>) -> Result<Self> {
        ensure!(shape.len() <= MAX_RANK, Model, "a tensor has {} axes, over the limit of {MAX_RANK}", shape.len());
        checked_count(&Vec::from_iter(shape.iter().flatten().copied()))?;
        Ok(Self { scalar, shape, is_state: false })
    }

    /// The shape, if all of it is known.
    pub fn fixed(&self) -> Option<Vec<usize>> {
        self.shape.iter().copied().collect()
    }

    pub fn allows(&self, shape: &[usize]) -> bool {
        self.shape.len() == shape.len()
            && self.shape.iter().zip(shape).all(|(own, len)| own.is_none_or(|own| own == *len))
    }
}

impl fmt::Display for Type {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lens = Vec::from_iter(self.shape.iter().map(|len| len.map_or("?".to_owned(), |len| len.to_string())));
        write!(formatter, "[{}]", lens.join(", "))
    }
}

/// A named value: an input of a function, or an output of an op.
#[derive(Clone, Debug)]
pub(crate) struct Port {
    pub name: String,
    pub kind: Type,
}

#[derive(Clone, Debug)]
pub(crate) enum Content {
    Floats(Vec<f32>),
    /// Integers that do not fit are clamped.
    Ints(Vec<i32>),
    Text(String),
    /// Little-endian. Elements of less than a byte form one stream of bits, least significant first.
    Bytes(Bytes),
    /// Something that no op reads, such as a dictionary.
    Other,
}

/// The nearest integer that a tensor can hold.
pub(crate) fn clamped(value: impl Into<i128>) -> i32 {
    value.into().clamp(i32::MIN.into(), i32::MAX.into()) as i32
}

/// A constant, whose content is known to fill its shape.
#[derive(Clone, Debug)]
pub(crate) struct Literal {
    pub scalar: Scalar,
    pub shape: Vec<usize>,
    pub content: Content,
}

impl Literal {
    const OTHER: Self = Self { scalar: Scalar::Other, shape: Vec::new(), content: Content::Other };

    fn new(kind: &Type, content: Content) -> Result<Self> {
        let Some(shape) = kind.fixed().filter(|_| kind.scalar != Scalar::Other) else { return Ok(Self::OTHER) };
        let scalar = kind.scalar;
        let count = shape.iter().product::<usize>();
        let (found, expected, unit) = match &content {
            Content::Floats(values) => (values.len(), count, "values"),
            Content::Ints(values) => (values.len(), count, "values"),
            Content::Bytes(bytes) => (bytes.len(), (count * scalar.bits()).div_ceil(8), "bytes"),
            Content::Text(_) | Content::Other => (0, 0, ""),
        };
        ensure!(found == expected, Model, "a constant of {} {kind} has {found} {unit}, not {expected}", scalar.name());
        Ok(Self { scalar, shape, content })
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Argument {
    Name(String),
    Literal(Literal),
}

#[derive(Debug)]
pub(crate) struct Op {
    pub kind: String,
    /// Its inputs and its attributes, except `name`. Older opsets have attributes where newer ones have inputs.
    pub arguments: Vec<(String, Vec<Argument>)>,
    pub outputs: Vec<Port>,
}

impl Op {
    pub fn argument(&self, name: &str) -> Option<&Argument> {
        self.arguments.iter().find(|(own, _)| own == name)?.1.first()
    }

    /// The name of the variable that is passed for a parameter, unless a literal is.
    pub fn variable(&self, name: &str) -> Option<&str> {
        if let Argument::Name(variable) = self.argument(name)? { Some(variable) } else { None }
    }
}

#[derive(Debug)]
pub(crate) struct Function {
    pub name: String,
    pub inputs: Vec<Port>,
    pub states: Vec<Port>,
    pub ops: Vec<Op>,
    pub outputs: Vec<Port>,
}

impl Function {
    fn new(name: String, parameters: Vec<Port>, ops: Vec<Op>, results: &[String]) -> Result<Self> {
        let (states, inputs) = parameters.into_iter().partition(|port| port.kind.is_state);
        let mut function = Self { name, inputs, states, ops, outputs: Vec::new() };
        let values = std::collections::HashMap::<_, _>::from_iter(function.values().map(|port| (&port.name, port)));
        let find = |result: &String| {
            let port = values.get(result).map(|&port| port.clone());
            port.ok_or_else(|| error!(Model, "`{}` returns `{result}`, which it never defines", function.name))
        };
        function.outputs = results.iter().map(find).collect::<Result<_>>()?;
        Ok(function)
    }

    /// Every value but the states.
    pub fn values(&self) -> impl Iterator<Item = &Port> {
        self.inputs.iter().chain(self.ops.iter().flat_map(|op| &op.outputs))
    }

    pub fn input(&self, name: &str) -> Option<&Port> {
        self.inputs.iter().find(|port| port.name == name)
    }
}

/// Finds the data of the record at an offset of a weight file.
type Blobs<'a> = dyn FnMut(&str, u64, Scalar) -> Result<Bytes> + 'a;
