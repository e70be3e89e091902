//! Parses a package's `model.mlmodel` protobuf. The messages declare only the fields that are needed to run a program.

use std::collections::BTreeMap;

use prost::Message;
use tokenmill_core::{Result, error};

use super::{Argument, Blobs, Content, Function, Literal, Op, Port, Scalar, Type, clamped};

#[derive(Message)]
struct Model {
    #[prost(message, tag = "502")]
    program: Option<Program>,
}

#[derive(Message)]
struct Program {
    #[prost(btree_map = "string, message", tag = "2")]
    functions: BTreeMap<String, Definition>,
}

#[derive(Message, PartialEq)]
struct Definition {
    #[prost(message, repeated, tag = "1")]
    inputs: Vec<Named>,
    #[prost(string, tag = "2")]
    opset: String,
    #[prost(btree_map = "string, message", tag = "3")]
    blocks: BTreeMap<String, Block>,
}

#[derive(Message, PartialEq)]
struct Block {
    #[prost(string, repeated, tag = "2")]
    outputs: Vec<String>,
    #[prost(message, repeated, tag = "3")]
    operations: Vec<Operation>,
}

#[derive(Message, PartialEq)]
struct Operation {
    #[prost(string, tag = "1")]
    kind: String,
    #[prost(btree_map = "string, message", tag = "2")]
    inputs: BTreeMap<String, Bindings>,
    #[prost(message, repeated, tag = "3")]
    outputs: Vec<Named>,
    #[prost(btree_map = "string, message", tag = "5")]
    attributes: BTreeMap<String, Value>,
}

#[derive(Message, PartialEq)]
struct Bindings {
    #[prost(message, repeated, tag = "1")]
    list: Vec<Binding>,
}

#[derive(Message, PartialEq)]
struct Binding {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, boxed, tag = "2")]
    value: Option<Box<Value>>,
}

#[derive(Message, PartialEq)]
struct Named {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, tag = "2")]
    kind: Option<ValueType>,
}

#[derive(Message, PartialEq)]
struct ValueType {
    #[prost(message, tag = "1")]
    tensor: Option<TensorType>,
    #[prost(message, tag = "5")]
    state: Option<StateType>,
}

#[derive(Message, PartialEq)]
struct StateType {
    #[prost(message, boxed, tag = "1")]
    wrapped: Option<Box<ValueType>>,
}

#[derive(Message, PartialEq)]
struct TensorType {
    #[prost(int32, tag = "1")]
    scalar: i32,
    #[prost(message, repeated, tag = "3")]
    dimensions: Vec<Dimension>,
}

#[derive(Message, PartialEq)]
struct Dimension {
    #[prost(message, tag = "1")]
    constant: Option<Size>,
}

#[derive(Message, PartialEq)]
struct Size {
    #[prost(uint64, tag = "1")]
    size: u64,
}

#[derive(Message, PartialEq)]
struct Value {
    #[prost(message, tag = "2")]
    kind: Option<ValueType>,
    #[prost(message, tag = "3")]
    immediate: Option<Immediate>,
    #[prost(message, tag = "5")]
    blob: Option<Blob>,
}

#[derive(Message, PartialEq)]
struct Blob {
    #[prost(string, tag = "1")]
    file: String,
    #[prost(uint64, tag = "2")]
    offset: u64,
}

#[derive(Message, PartialEq)]
struct Immediate {
    #[prost(message, boxed, tag = "1")]
    tensor: Option<Box<Elements>>,
}

#[derive(Message, PartialEq)]
struct Elements {
    #[prost(message, tag = "1")]
    floats: Option<Floats>,
    #[prost(message, tag = "2")]
    ints: Option<Ints>,
    #[prost(message, tag = "3")]
    bools: Option<Ints>,
    #[prost(message, tag = "4")]
    strings: Option<Strings>,
    #[prost(message, tag = "5")]
    longs: Option<Ints>,
    #[prost(message, tag = "6")]
    doubles: Option<Doubles>,
    #[prost(message, tag = "7")]
    bytes: Option<Raw>,
}

#[derive(Message, PartialEq)]
struct Floats {
    #[prost(float, repeated, tag = "1")]
    values: Vec<f32>,
}

/// Booleans and integers of both widths are the same on the wire.
#[derive(Message, PartialEq)]
struct Ints {
    #[prost(int64, repeated, tag = "1")]
    values: Vec<i64>,
}

#[derive(Message, PartialEq)]
struct Strings {
    #[prost(string, repeated, tag = "1")]
    values: Vec<String>,
}

#[derive(Message, PartialEq)]
struct Doubles {
    #[prost(double, repeated, tag = "1")]
    values: Vec<f64>,
}

#[derive(Message, PartialEq)]
struct Raw {
    #[prost(bytes = "vec", tag = "1")]
    values: Vec<u8>,
}

/// The model's functions, or `None` if it is not an ML Program.
pub(crate) fn parse(bytes: &[u8], blobs: &mut Blobs) -> Result<Option<Vec<Function>>> {
    let model = Model::decode(bytes).map_err(|_| error!(Model, "it is truncated, or no Core ML model"))?;
    let function = |(name, mut definition): (String, Definition)| {
        let block = definition.blocks.remove(&definition.opset);
        let block = block.ok_or_else(|| error!(Model, "the function `{name}` has no body"))?;
        let ops = block.operations.into_iter().map(|operation| op(operation, blobs)).collect::<Result<_>>()?;
        Function::new(name, ports(definition.inputs)?, ops, &block.outputs)
    };
    model.program.map(|program| program.functions.into_iter().map(function).collect()).transpose()
}

fn op(Operation { kind, inputs, outputs, attributes }: Operation, blobs: &mut Blobs) -> Result<Op> {
    let mut arguments = Vec::with_capacity(inputs.len());
    for (name, Bindings { list }) in inputs {
        let bind = |Binding { name, value }| match value {
            Some(value) => literal(*value, blobs).map(Argument::Literal),
            None => Ok(Argument::Name(name)),
        };
        arguments.push((name, list.into_iter().map(bind).collect::<Result<_>>()?));
    }
    for (name, value) in attributes.into_iter().filter(|(name, _)| name != "name") {
        arguments.push((name, vec![Argument::Literal(literal(value, blobs)?)]));
    }
    Ok(Op { kind, arguments, outputs: ports(outputs)? })
}

fn ports(named: Vec<Named>) -> Result<Vec<Port>> {
    named.into_iter().map(|Named { name, kind }| Ok(Port { name, kind: type_of(kind)? })).collect()
}

fn type_of(kind: Option<ValueType>) -> Result<Type> {
    match kind {
        Some(ValueType { tensor: Some(TensorType { scalar, dimensions }), .. }) => {
            let scalar =
                Scalar::ALL.iter().find(|entry| entry.proto_id == scalar).map_or(Scalar::Other, |entry| entry.scalar);
            let len = |dimension: Dimension| dimension.constant.map(|len| len.size.try_into().unwrap_or(usize::MAX));
            Type::tensor(scalar, dimensions.into_iter().map(len).collect())
        }
        Some(ValueType { state: Some(StateType { wrapped }), .. }) => {
            Ok(Type { is_state: true, ..type_of(wrapped.map(|kind| *kind))? })
        }
        _ => Ok(Type::OTHER),
    }
}

fn literal(Value { kind, immediate, blob }: Value, blobs: &mut Blobs) -> Result<Literal> {
    let kind = type_of(kind)?;
    let content = match (blob, immediate.and_then(|immediate| immediate.tensor).map(|elements| *elements)) {
        (Some(Blob { file, offset }), _) => Content::Bytes(blobs(&file, offset, kind.scalar)?),
        (_, Some(Elements { floats: Some(floats), .. })) => Content::Floats(floats.values),
        (_, Some(Elements { doubles: Some(doubles), .. })) => {
            Content::Floats(doubles.values.into_iter().map(|value| value as f32).collect())
        }
        (
            _,
            Some(
                Elements { ints: Some(ints), .. }
                | Elements { bools: Some(ints), .. }
                | Elements { longs: Some(ints), .. },
            ),
        ) => Content::Ints(ints.values.into_iter().map(clamped).collect()),
        (_, Some(Elements { strings: Some(strings), .. })) => Content::Text(strings.values.concat()),
        (_, Some(Elements { bytes: Some(bytes), .. })) => Content::Bytes(bytes.values.into()),
        (_, Some(_)) => Content::Ints(Vec::new()),
        (_, None) => Content::Other,
    };
    Literal::new(&kind, content)
}
