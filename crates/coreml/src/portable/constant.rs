//! Turns constants, and the ops that only unpack them, into tensors and palettes.

use std::sync::Arc;

use half::{bf16, f16};
use tokenmill_core::{Bytes, Result, ensure, error};

use super::palette::{Palette, field};
use crate::{
    program::{Content, Literal, Scalar, clamped},
    tensor::{Data, Number, Tensor, zeros},
    view::{Dims, checked_count},
};

/// A constant smaller than this is copied, so that it does not keep a whole unzipped file in memory.
const MAPPED_BYTES: usize = 8 << 20;

pub(super) const UNPACKING_OPS: [&str; 4] =
    ["constexpr_lut_to_dense", "constexpr_blockwise_shift_scale", "constexpr_affine_dequantize", "constexpr_cast"];

#[derive(Clone)]
pub(super) enum Constant<'a> {
    Literal(&'a Literal),
    Palette(Arc<Palette>),
    Expanded(Tensor),
}

impl Constant<'_> {
    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Literal(literal) => &literal.shape,
            Self::Palette(palette) => &palette.shape,
            Self::Expanded(tensor) => tensor.shape(),
        }
    }

    pub fn tensor(&self) -> Result<Tensor> {
        match self {
            Self::Literal(literal) => tensor_of(literal),
            Self::Palette(palette) => palette.expanded(),
            Self::Expanded(tensor) => Ok(tensor.clone()),
        }
    }

    /// Its first value as an integer.
    pub fn int(&self) -> Result<i32> {
        self.tensor()?.values()?.first().copied().ok_or_else(|| error!(Model, "a constant is empty"))
    }

    /// The address of its bytes, if they are in a weight file. The functions of one model share those bytes.
    pub fn address(&self) -> Option<usize> {
        let Self::Literal(Literal { content: Content::Bytes(bytes), .. }) = self else { return None };
        Some(bytes.as_ptr().addr())
    }
}

fn tensor_of(&Literal { scalar, ref shape, ref content }: &Literal) -> Result<Tensor> {
    let bytes = match content {
        Content::Floats(values) => return Ok(Tensor::new(shape, values.clone())),
        Content::Ints(values) => return Ok(Tensor::new(shape, values.clone())),
        Content::Bytes(bytes) if scalar.bits() > 0 => bytes,
        _ => return Err(error!(Model, "a constant of the type `{}` cannot be used as numbers", scalar.name())),
    };
    if scalar == Scalar::F16 && bytes.len() >= MAPPED_BYTES && bytemuck::try_cast_slice::<_, f16>(bytes).is_ok() {
        return Ok(Tensor::stored(shape, Data::Mapped(bytes.clone())));
    }
    fn decode<T: Number, const N: usize>(
        shape: &[usize],
        bytes: &[u8],
        value: impl Fn([u8; N]) -> T,
    ) -> Result<Tensor> {
        let mut values = zeros(shape)?;
        for (target, &bytes) in values.iter_mut().zip(bytes.as_chunks().0) {
            *target = value(bytes);
        }
        Ok(Tensor::new(shape, values))
    }
    match scalar {
        // Vectors are scales and biases, which would otherwise be widened at every use.
        Scalar::F16 if shape.iter().filter(|&&len| len > 1).count() <= 1 => {
            decode(shape, bytes, |bytes| f16::from_le_bytes(bytes).to_f32())
        }
        Scalar::F16 => decode(shape, bytes, f16::from_le_bytes),
        Scalar::Bf16 => decode(shape, bytes, |bytes| bf16::from_le_bytes(bytes).to_f32()),
        Scalar::F32 => decode(shape, bytes, f32::from_le_bytes),
        Scalar::F64 => decode(shape, bytes, |bytes| f64::from_le_bytes(bytes) as f32),
        Scalar::I8 => decode(shape, bytes, |bytes| i32::from(i8::from_le_bytes(bytes))),
        Scalar::I16 => decode(shape, bytes, |bytes| i32::from(i16::from_le_bytes(bytes))),
        Scalar::U16 => decode(shape, bytes, |bytes| i32::from(u16::from_le_bytes(bytes))),
        Scalar::I32 => decode(shape, bytes, i32::from_le_bytes),
        Scalar::U32 => decode(shape, bytes, |bytes| clamped(u32::from_le_bytes(bytes))),
        Scalar::I64 => decode(shape, bytes, |bytes| clamped(i64::from_le_bytes(bytes))),
        Scalar::U64 => decode(shape, bytes, |bytes| clamped(u64::from_le_bytes(bytes))),
        _ => {
            let sign = if scalar == Scalar::I4 { 8 } else { 0 };
            let mut values = zeros(shape)?;
            for (index, value) in values.iter_mut().enumerate() {
                *value = (field(bytes, scalar.bits(), index) as i32 ^ sign) - sign;
            }
            Ok(Tensor::new::<i32>(shape, values))
        }
    }
}

/// Evaluates one of the [`UNPACKING_OPS`].
pub(super) fn unpack<'a>(kind: &str, arguments: &[(&str, Constant<'a>)], result: Scalar) -> Result<Constant<'a>> {
    let optional = |name: &str| arguments.iter().find(|(own, _)| *own == name).map(|(_, constant)| constant);
    let get = |name: &str| optional(name).ok_or_else(|| error!(Model, "`{name}` is missing"));
    let expanded = match kind {
        "constexpr_lut_to_dense" => {
            let indices = get("indices")?;
            let lut = get("lut")?.tensor()?;
            let Constant::Literal(indices) = indices else {
                return Err(error!(Model, "indices that are themselves compressed are not supported"));
            };
            let palette = match optional("shape") {
                // Before iOS 18 there was one palette, and the indices came packed in bytes.
                Some(shape) => {
                    let shape = Dims::from_iter(shape.tensor()?.values::<i32>()?.iter().map(|&len| len as usize));
                    let lut = lut.reshaped(&Dims::from_iter(shape.iter().map(|_| 1).chain([lut.count(), 1])))?;
                    checked_count(&shape)?;
                    Palette::new(stream(indices)?, &shape, &lut, 0)?
                }
                None => {
                    let fits =
                        lut.shape().iter().rev().nth(1) == 1usize.checked_shl(indices.scalar.bits() as u32).as_ref();
                    ensure!(
                        fits,
                        Model,
                        "a palette of {:?} does not suit {} indices",
                        lut.shape(),
                        indices.scalar.name()
                    );
                    let axis = optional("vector_axis").map_or(Ok(0), Constant::int)?;
                    Palette::new(stream(indices)?, &indices.shape, &lut, axis)?
                }
            };
            return Ok(Constant::Palette(Arc::new(palette)));
        }
        "constexpr_blockwise_shift_scale" => {
            let offset = optional("offset").map(Constant::tensor).transpose()?;
            dequantize(&get("data")?.tensor()?, &get("scale")?.tensor()?, offset.as_ref())?
        }
        "constexpr_affine_dequantize" => {
            let data = get("quantized_data")?.tensor()?;
            let axis = super::ops::axis_of(get("axis")?.int()?, data.rank())?;
            let along = |name: &str| {
                let values = get(name)?.tensor()?;
                values.reshaped(&Dims::from_iter(
                    (0..data.rank()).map(|own| if own == axis { values.count() } else { 1 }),
                ))
            };
            dequantize(&data, &along("scale")?, Some(&along("zero_point")?))?
        }
        _ => get("source_val")?.tensor()?,
    };
    Ok(Constant::Expanded(if result == Scalar::F16 { expanded.typed::<f16>()? } else { expanded }))
}

/// The elements as one stream of bits. MIL text lists the values of small tensors, so those are packed here.
fn stream(literal: &Literal) -> Result<Bytes> {
    let bits = literal.scalar.bits();
    match &literal.content {
        Content::Bytes(bytes) => Ok(bytes.clone()),
        Content::Ints(values) if bits <= 8 => {
            let mut bytes = vec![0; (values.len() * bits).div_ceil(8)];
            for at in 0..values.len() * bits {
                bytes[at / 8] |= ((values[at / bits] >> (at % bits) & 1) as u8) << (at % 8);
            }
            Ok(bytes.into())
        }
        _ => Err(error!(Model, "the indices of a palette are not small integers")),
    }
}

/// Computes `scale × (data − offset)` blockwise. The shapes of `scale` and `offset` give the number of blocks along
/// each axis.
fn dequantize(data: &Tensor, scale: &Tensor, offset: Option<&Tensor>) -> Result<Tensor> {
    let broadcast = |blocks: &Tensor| {
        let pairs = || blocks.shape().iter().zip(data.shape());
        let fits = blocks.rank() == data.rank() && pairs().all(|(&count, len)| count > 0 && len % count == 0);
        ensure!(fits, Model, "{:?} cannot be cut into {:?} blocks", data.shape(), blocks.shape());
        let blocks = blocks.reshaped(&Dims::from_iter(pairs().flat_map(|(&count, _)| [count, 1])))?;
        blocks.broadcast(&Dims::from_iter(pairs().flat_map(|(&count, len)| [count, len / count])))?.to_vec::<f32>()
    };
    let mut values = data.to_vec::<f32>()?;
    if let Some(offset) = offset {
        for (value, offset) in values.iter_mut().zip(broadcast(offset)?) {
            *value -= offset;
        }
    }
    for (value, scale) in values.iter_mut().zip(broadcast(scale)?) {
        *value *= scale;
    }
    Ok(Tensor::new(data.shape(), values))
}
