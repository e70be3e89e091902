//! Joins the tensors of each quantized module into one weight: its codes, its scales, and any zero points.
//!
//! A module that cannot be joined becomes an [unusable](Tensor::unusable) tensor, so that it does no harm in a part of
//! the model that is left out.

use safetensors::Dtype;
use tokenmill_core::{
    Result, ensure, error,
    transcode::{
        AffineCodes, CodeLayout, Element, Fp4Codes, Fp8Codes, GroupLayout, GroupShape, GroupValues, Offsets,
        ZeroPointBias,
    },
};

use super::{
    scheme::{Grouping, MlxLayer, MlxMode, Scheme, WeightArgs},
    stored::{StoredTensor, StoredTensors},
};
use crate::checkpoint::tensors::{Tensor, Tensors};

/// The ends of the names of tensors that say how to quantize activations or the KV cache. The devices choose their own
/// scales for those as they run, so these tensors are not used.
const ACTIVATION_PARAMETERS: [&str; 15] = [
    "input_scale",
    "input_global_scale",
    "input_zero_point",
    "activation_scale",
    "output_scale",
    "output_zero_point",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".prob_scale",
    ".k_zero_point",
    ".v_zero_point",
    ".k_bias",
    ".v_bias",
];

/// Gives every weight the name that it would have in a model that is not quantized.
pub(super) fn assemble(mut stored: StoredTensors, scheme: &Scheme) -> Tensors {
    let mut tensors = Tensors::new();
    let holders = stored.iter().filter_map(|(name, tensor)| Some((name.clone(), weight_name(name, tensor)?)));
    for (holder, weight) in Vec::from_iter(holders) {
        // A weight that is there twice leaves its codes over, which is an error.
        if tensors.contains_key(&weight) || (holder != weight && stored.contains_key(&weight)) {
            continue;
        }
        let Some(codes) = stored.remove(&holder) else { continue };
        let mut module = Module { weight: &weight, stored: &mut stored };
        let tensor = module.join(&holder, &codes, scheme).unwrap_or_else(|cause| {
            Tensor::unusable(
                codes.shape,
                format!("cannot be read: {cause}; download the model again, or another release of it"),
            )
        });
        tensors.insert(weight, tensor);
    }
    if !matches!(scheme, Scheme::None) || !tensors.is_empty() {
        stored.retain(|name, _| !ACTIVATION_PARAMETERS.iter().any(|end| name.ends_with(end)));
        // AutoGPTQ gives every module a bias, even one of a kind that has none.
        let is_of_one_expert =
            |name: &str| name.split_once(".experts.").is_some_and(|(_, rest)| rest.starts_with(char::is_numeric));
        stored.retain(|name, tensor| !(is_of_one_expert(name) && name.ends_with(".bias") && tensor.is_all_zeros()));
    }
    tensors.extend(stored.into_iter().map(|(name, tensor)| (name, tensor.into_tensor())));
    tensors
}

/// If a tensor holds the codes of a weight, the name of that weight.
fn weight_name(name: &str, tensor: &StoredTensor) -> Option<String> {
    if let Some(module) = name.strip_suffix(".qweight") {
        return Some(format!("{module}.weight"));
    }
    if let Some(weight) = name.strip_suffix("_packed").or(name.strip_suffix("_blocks")) {
        return Some(weight.to_owned());
    }
    let has_codes = matches!(tensor.dtype, Dtype::U32 | Dtype::U8 | Dtype::I8 | Dtype::F8_E4M3);
    // Stacked experts are named like a module.
    (has_codes && (name.ends_with(".weight") || name.ends_with("_proj"))).then(|| name.to_owned())
}

/// The shape of a weight, which may be a stack of matrices.
#[derive(Clone, Copy)]
struct Shape {
    matrices: usize,
    rows: usize,
    columns: usize,
}

impl Shape {
    /// That of row-major codes of so many bits.
    fn of(codes: &StoredTensor, bits: usize) -> Result<Self> {
        let (matrices, rows, items) = match codes.shape[..] {
            [rows, items] => (1, rows, items),
            [matrices, rows, items] => (matrices, rows, items),
            _ => return Err(error!(Model, "its shape {:?} is not that of a matrix", codes.shape)),
        };
        ensure!(!codes.bytes.is_empty(), Model, "it is empty");
        Ok(Self { matrices, rows, columns: items * codes.dtype.bitsize() / bits })
    }

    fn grouped(self, [group_rows, group_len]: [usize; 2]) -> GroupShape {
        GroupShape { matrices: self.matrices, rows: self.rows, columns: self.columns, group_rows, group_len }
    }

    fn dimensions(self) -> Vec<usize> {
        let Self { matrices, rows, columns } = self;
        if matrices == 1 { vec![rows, columns] } else { vec![matrices, rows, columns] }
    }

    /// The groups that a row-major tensor of scales stands for: the whole matrix, each row, or one of these `blocks`.
    /// If no blocks are known, any that divide the matrix will do.
    fn groups_of(self, scales: &Part, blocks: &[[usize; 2]]) -> Result<GroupShape> {
        let mut dimensions = &scales.tensor.shape[..];
        if self.matrices > 1 && dimensions.first() == Some(&self.matrices) {
            dimensions = &dimensions[1..];
        }
        let counts = match *dimensions {
            [] => [1, 1],
            [down] => [down, 1],
            [down, across] | [down, 1, across, 1] => [down, across],
            _ => [0, 0],
        };
        let even = [self.rows / counts[0].max(1), self.columns / counts[1].max(1)];
        let is_even = even[0] * counts[0] == self.rows && even[1] * counts[1] == self.columns;
        let mut candidates = [blocks, &[[self.rows, self.columns], [1, self.columns]]].concat();
        candidates.extend((blocks.is_empty() && is_even).then_some(even));
        let fits = |block: &[usize; 2]| [self.rows.div_ceil(block[0]), self.columns.div_ceil(block[1])] == counts;
        candidates.into_iter().find(fits).map(|block| self.grouped(block)).ok_or_else(|| scales.misshapen())
    }
}

/// A side tensor of a weight.
struct Part {
    name: String,
    tensor: StoredTensor,
}

impl Part {
    fn misshapen(&self) -> tokenmill_core::Error {
        let Self { name, tensor: StoredTensor { dtype, shape, .. } } = self;
        error!(
            Model,
            "`{name}` is {dtype} of shape {shape:?}, which does not fit the weight and its quantization settings"
        )
    }

    fn values(&self, element: Element, layout: GroupLayout, shape: GroupShape) -> Result<GroupValues> {
        GroupValues::new(self.tensor.bytes.clone(), element, layout, shape).map_err(|_| self.misshapen())
    }

    /// Its values as scales. Some writers store 8-bit floats as U8, and `byte` is then their real type.
    fn scales(&self, byte: Element, layout: GroupLayout, shape: GroupShape) -> Result<GroupValues> {
        let element = match self.tensor.dtype {
            Dtype::F8_E4M3 => Element::E4M3,
            Dtype::F8_E8M0 => Element::E8M0,
            Dtype::U8 => byte,
            _ => Element::Float(self.tensor.scale_type().ok_or_else(|| self.misshapen())?),
        };
        self.values(element, layout, shape)
    }

    fn row_major_scales(&self, shape: GroupShape) -> Result<GroupValues> {
        self.scales(Element::E8M0, GroupLayout::RowMajor, shape)
    }

    fn integers(&self) -> Result<Vec<i32>> {
        self.tensor.integers().ok_or_else(|| self.misshapen())
    }
}

/// The tensors beside one weight's codes.
struct Module<'a> {
    weight: &'a str,
    stored: &'a mut StoredTensors,
}

impl Module<'_> {
    /// The name of a part. An `end` with a dot belongs to the module, and any other is added to the weight's name.
    fn name_of(&self, end: &str) -> String {
        let stem = if end.starts_with('.') { self.weight.trim_end_matches(".weight") } else { self.weight };
        format!("{stem}{end}")
    }

    fn optional(&mut self, end: &str) -> Option<Part> {
        self.stored.remove_entry(&self.name_of(end)).map(|(name, tensor)| Part { name, tensor })
    }

    fn required(&mut self, end: &str) -> Result<Part> {
        self.optional(end).ok_or_else(|| error!(Model, "`{}` is missing", self.name_of(end)))
    }

    /// A part that must be there if `is_needed`.
    fn part(&mut self, end: &str, is_needed: bool) -> Result<Option<Part>> {
        if is_needed { self.required(end).map(Some) } else { Ok(self.optional(end)) }
    }

    /// `holder` is the name of the tensor of codes.
    fn join(&mut self, holder: &str, codes: &StoredTensor, scheme: &Scheme) -> Result<Tensor> {
        let is_renamed = holder != self.weight;
        let is_qweight = holder.ends_with(".qweight");
        match (scheme, codes.dtype) {
            (Scheme::Mlx(usual, overrides), Dtype::U32) if !is_renamed => {
                self.mlx(codes, *overrides.get(self.weight.trim_end_matches(".weight")).unwrap_or(usual))
            }
            (Scheme::Awq(grouping), Dtype::I32) if is_qweight => self.awq(codes, *grouping),
            (Scheme::Gptq(grouping, bias), Dtype::I32) if is_qweight => self.gptq(codes, *grouping, *bias),
            (Scheme::CompressedTensors(groups), Dtype::I32 | Dtype::I8) if !is_qweight => {
                self.compressed(codes, groups)
            }
            (Scheme::CompressedTensors(_), Dtype::U8) => self.fp4(codes, "_global_scale", f32::recip),
            (Scheme::Mxfp4, Dtype::U8) => self.mxfp4_blocks(codes),
            (Scheme::ModelOpt, Dtype::U8) => self.fp4(codes, "_scale_2", |scale| scale),
            (Scheme::CompressedTensors(groups), Dtype::F8_E4M3) => self.fp8(codes, &blocks_of(groups, 8)),
            (Scheme::Fp8(block), Dtype::F8_E4M3) => self.fp8(codes, block.as_slice()),
            (Scheme::ModelOpt, Dtype::F8_E4M3) => self.fp8(codes, &[]),
            (Scheme::None, dtype) => Err(error!(
                Model,
                "`{holder}` has quantized values ({dtype}), but config.json has no `quantization_config`"
            )),
            (_, dtype) => Err(error!(Model, "`{holder}` is {dtype}, which the model's quantization does not have")),
        }
    }

    fn mlx(&mut self, codes: &StoredTensor, MlxLayer { mode, bits, group_size }: MlxLayer) -> Result<Tensor> {
        let shape = Shape::of(codes, bits)?;
        let groups = shape.grouped([1, group_size]);
        let byte = if mode == MlxMode::Nvfp4 { Element::E4M3 } else { Element::E8M0 };
        let scales = self.required(".scales")?.scales(byte, GroupLayout::RowMajor, groups)?;
        match mode {
            MlxMode::Affine => {
                let biases = Offsets::Biases(self.required(".biases")?.row_major_scales(groups)?);
                let affine = AffineCodes::new(bits, CodeLayout::RowMajor, codes.bytes.len(), scales, biases, None)?;
                Ok(affine_tensor(shape, codes, affine))
            }
            MlxMode::Mxfp4 | MlxMode::Nvfp4 => fp4_tensor(shape, codes, scales),
            MlxMode::Mxfp8 => fp8_tensor(shape, codes, scales),
        }
    }

    /// The codes have one more dimension than the weight, for the 16 bytes of a block.
    fn mxfp4_blocks(&mut self, codes: &StoredTensor) -> Result<Tensor> {
        let [matrices, rows, blocks, 16] = codes.shape[..] else {
            return Err(error!(Model, "its shape {:?} is not that of MXFP4 blocks", codes.shape));
        };
        ensure!(!codes.bytes.is_empty(), Model, "it is empty");
        let shape = Shape { matrices, rows, columns: 32 * blocks };
        fp4_tensor(shape, codes, self.required("_scales")?.row_major_scales(shape.grouped([1, 32]))?)
    }

    fn awq(&mut self, codes: &StoredTensor, grouping: Grouping) -> Result<Tensor> {
        let Shape { matrices, rows: columns, columns: rows } = Shape::of(codes, 4)?;
        let shape = Shape { matrices, rows, columns };
        let (scales, groups) = self.column_major_scales(shape, grouping)?;
        let zeros = self.required(".qzeros")?.values(Element::Packed(4), GroupLayout::Awq, groups)?;
        let zeros = Offsets::ZeroPoints(zeros, ZeroPointBias::None);
        Ok(affine_tensor(shape, codes, AffineCodes::new(4, CodeLayout::Awq, codes.bytes.len(), scales, zeros, None)?))
    }

    fn gptq(&mut self, codes: &StoredTensor, grouping: Grouping, bias: ZeroPointBias) -> Result<Tensor> {
        let Shape { matrices, rows: words, columns: rows } = Shape::of(codes, 32)?;
        let zeros = self.required(".qzeros")?;
        let mut bits = grouping.bits;
        if grouping.has_overrides {
            bits = zeros.tensor.shape.last().map_or(bits, |words| words.saturating_mul(32) / rows);
            ensure!([2, 3, 4, 8].contains(&bits), Model, "codes of {bits} bits are not supported");
        }
        let shape = Shape { matrices, rows, columns: words * 32 / bits };
        let (scales, groups) = self.column_major_scales(shape, grouping)?;
        let zeros = Offsets::ZeroPoints(zeros.values(Element::Packed(bits), GroupLayout::ColumnMajor, groups)?, bias);
        let g_idx = self.part(".g_idx", grouping.desc_act)?.map(|part| part.integers()).transpose()?;
        let affine = AffineCodes::new(bits, CodeLayout::Gptq, codes.bytes.len(), scales, zeros, g_idx.as_deref())?;
        Ok(affine_tensor(shape, codes, affine))
    }

    /// The scales of AWQ or GPTQ, and the groups that they are for.
    fn column_major_scales(&mut self, shape: Shape, grouping: Grouping) -> Result<(GroupValues, GroupShape)> {
        let scales = self.required(".scales")?;
        let [count, _] = scales.tensor.shape[..] else { return Err(scales.misshapen()) };
        let mut group_len = grouping.group_size.unwrap_or(shape.columns).max(1);
        if grouping.has_overrides && count > 0 && shape.columns.div_ceil(group_len) != count {
            group_len = shape.columns.div_ceil(count).next_multiple_of(32);
        }
        ensure!(shape.columns.div_ceil(group_len.max(1)) == count, Model, "{}", scales.misshapen());
        let groups = shape.grouped([1, group_len]);
        Ok((scales.scales(Element::E8M0, GroupLayout::ColumnMajor, groups)?, groups))
    }

    /// The integer formats of compressed-tensors: codes packed into words, or a signed byte each.
    fn compressed(&mut self, codes: &StoredTensor, config_groups: &[WeightArgs]) -> Result<Tensor> {
        let is_packed = codes.dtype == Dtype::I32;
        let mut bits = 8;
        if is_packed {
            let dimensions = self.required("_shape")?;
            let columns = dimensions.integers()?.last().and_then(|&columns| usize::try_from(columns).ok());
            let row_bits = Shape::of(codes, 1)?.columns;
            let fits = |args: &&WeightArgs| columns.map(|columns| columns * args.bits) == Some(row_bits);
            bits = config_groups.iter().find(fits).ok_or_else(|| dimensions.misshapen())?.bits;
        }
        let shape = Shape::of(codes, bits)?;
        let possible = || config_groups.iter().filter(|args| !is_packed || args.bits == bits);
        let scales = self.required("_scale")?;
        let groups = shape.groups_of(&scales, &Vec::from_iter(possible().filter_map(|args| args.block)))?;

        let offsets = match self.part("_zero_point", possible().all(|args| !args.is_symmetric))? {
            Some(zeros) => {
                let element = match zeros.tensor.dtype {
                    Dtype::I8 => Element::I8,
                    Dtype::I32 if is_packed && (shape.matrices == 1 || (shape.rows * bits).is_multiple_of(32)) => {
                        Element::Packed(bits)
                    }
                    _ => return Err(zeros.misshapen()),
                };
                Offsets::ZeroPoints(zeros.values(element, GroupLayout::RowMajor, groups)?, ZeroPointBias::None)
            }
            None => Offsets::Symmetric,
        };
        let g_idx = self.part("_g_idx", possible().all(|args| args.reorders_groups))?;
        // Indices that were never set are -1.
        let g_idx =
            g_idx.map(|part| part.integers()).transpose()?.filter(|indices| indices.iter().any(|&index| index != -1));
        let layout = if is_packed { CodeLayout::RowMajor } else { CodeLayout::SignedBytes };
        let affine = AffineCodes::new(
            bits,
            layout,
            codes.bytes.len(),
            scales.row_major_scales(groups)?,
            offsets,
            g_idx.as_deref(),
        )?;
        Ok(affine_tensor(shape, codes, affine))
    }

    /// NVFP4, whose scale for the whole matrix is in `global`, or MXFP4. `to_factor` makes that scale a multiplier.
    fn fp4(&mut self, codes: &StoredTensor, global: &str, to_factor: fn(f32) -> f32) -> Result<Tensor> {
        let shape = Shape::of(codes, 4)?;
        let scales = self.required("_scale")?;
        let mut tensor =
            fp4_tensor(shape, codes, scales.row_major_scales(shape.groups_of(&scales, &[[1, 16], [1, 32]])?)?)?;
        if scales.tensor.dtype == Dtype::F8_E4M3 {
            let global = self.required(global)?;
            let values = global.tensor.floats().filter(|values| [1, shape.matrices].contains(&values.len()));
            tensor.scales = Some(values.ok_or_else(|| global.misshapen())?.into_iter().map(to_factor).collect());
        }
        Ok(tensor)
    }

    fn fp8(&mut self, codes: &StoredTensor, blocks: &[[usize; 2]]) -> Result<Tensor> {
        let shape = Shape::of(codes, 8)?;
        // Despite its name, `weight_scale_inv` is a multiplier, as `weight_scale` is.
        let scales = match self.optional("_scale_inv") {
            Some(scales) => scales,
            None => self.required("_scale")?,
        };
        if let Some(zeros) = self.optional("_zero_point") {
            ensure!(
                zeros.tensor.is_all_zeros(),
                Model,
                "FP8 with the zero points of `{}` is not supported",
                zeros.name
            );
        }
        fp8_tensor(shape, codes, scales.row_major_scales(shape.groups_of(&scales, blocks)?)?)
    }
}

fn blocks_of(config_groups: &[WeightArgs], bits: usize) -> Vec<[usize; 2]> {
    config_groups.iter().filter(|args| args.bits == bits).filter_map(|args| args.block).collect()
}

fn affine_tensor(shape: Shape, codes: &StoredTensor, affine: AffineCodes) -> Tensor {
    Tensor::transcoded(shape.dimensions(), affine.dtype(), codes.bytes.clone(), affine)
}

fn fp4_tensor(shape: Shape, codes: &StoredTensor, scales: GroupValues) -> Result<Tensor> {
    let fp4 = Fp4Codes::new(codes.bytes.len(), scales)?;
    Ok(Tensor::transcoded(shape.dimensions(), fp4.dtype(), codes.bytes.clone(), fp4))
}

fn fp8_tensor(shape: Shape, codes: &StoredTensor, scales: GroupValues) -> Result<Tensor> {
    let fp8 = Fp8Codes::new(shape.columns, codes.bytes.len(), Some(scales))?;
    Ok(Tensor::transcoded(shape.dimensions(), fp8.dtype(), codes.bytes.clone(), fp8))
}
