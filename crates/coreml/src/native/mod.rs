//! The executor that is Core ML itself. It needs macOS 15.
#![allow(unsafe_code)]

mod arrays;
mod cache;

use std::{collections::HashMap, path::Path};

use objc2::{
    AnyThread, available,
    rc::{Retained, autoreleasepool},
    runtime::{AnyObject, ProtocolObject},
};
use objc2_core_ml::{
    MLComputeUnits, MLDictionaryFeatureProvider, MLFeatureProvider, MLModel, MLModelConfiguration, MLState,
};
use objc2_foundation::{NSDictionary, NSError, NSString, NSURL};
use tokenmill_core::{Error, Result, ensure, error};

use crate::{
    CoreMlUnits, Executor,
    program::{Function, Part, Port},
    tensor::Tensor,
};

struct Loaded {
    model: Retained<MLModel>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    has_states: bool,
}

pub(crate) struct Native {
    units: MLComputeUnits,
    functions: Vec<Loaded>,
    states: HashMap<usize, Retained<MLState>>,
}

// SAFETY: Core ML asks only that a model and a state be used by one thread at a time, which `&mut self` ensures.
unsafe impl Send for Native {}

impl Native {
    pub fn new(units: CoreMlUnits) -> Self {
        Self { units: compute_units(units), functions: Vec::new(), states: HashMap::new() }
    }
}

fn compute_units(units: CoreMlUnits) -> MLComputeUnits {
    match units {
        CoreMlUnits::NeuralEngine => MLComputeUnits::CPUAndNeuralEngine,
        CoreMlUnits::All => MLComputeUnits::All,
        CoreMlUnits::Gpu => MLComputeUnits::CPUAndGPU,
        CoreMlUnits::Cpu => MLComputeUnits::CPUOnly,
    }
}

fn url(path: &Path) -> Result<Retained<NSURL>> {
    NSURL::from_directory_path(path)
        .ok_or_else(|| error!(Io, "Core ML cannot take the path {}; rename it", path.display()))
}

fn failed(action: &str, cause: &NSError) -> Error {
    let cause = cause.localizedDescription().to_string().replace('\n', " ");
    error!(Runtime, "Core ML cannot {action} ({cause}); try other Core ML units, or the CPU device")
}

impl Executor for Native {
    fn load(&mut self, part: &Part, functions: &[&Function]) -> Result<()> {
        ensure!(available!(macos = 15.0), Runtime, "Core ML has states only from macOS 15 on; use the CPU device");
        if functions.is_empty() {
            return Ok(());
        }
        let compiled = url(&autoreleasepool(|_| cache::compiled(part))?)?;
        for function in functions {
            // SAFETY: the objects are valid, and these selectors exist from macOS 15 on.
            let model = autoreleasepool(|_| unsafe {
                let configuration = MLModelConfiguration::new();
                configuration.setComputeUnits(self.units);
                // A model that has only `main` rejects any function name.
                if part.functions.len() > 1 || function.name != "main" {
                    configuration.setFunctionName(Some(&NSString::from_str(&function.name)));
                }
                MLModel::modelWithContentsOfURL_configuration_error(&compiled, &configuration)
            });
            self.functions.push(Loaded {
                model: model.map_err(|cause| failed(&format!("load `{}`", function.name), &cause))?,
                inputs: function.inputs.clone(),
                outputs: function.outputs.clone(),
                has_states: !function.states.is_empty(),
            });
        }
        Ok(())
    }

    fn set_units(&mut self, units: CoreMlUnits) {
        self.units = compute_units(units);
    }

    fn renew(&mut self, states: usize, function: usize) {
        // SAFETY: the model is valid, and one without states gives an empty set.
        self.states.insert(states, autoreleasepool(|_| unsafe { self.functions[function].model.newState() }));
    }

    fn predict(&mut self, function: usize, states: usize, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let loaded = &self.functions[function];
        let state = self.states.get(&states).filter(|_| loaded.has_states);
        autoreleasepool(|_| {
            // The arrays are new for each call, since reused ones have been seen to be corrupted.
            let arrays =
                loaded.inputs.iter().zip(&inputs).map(|(port, tensor)| arrays::from_tensor(tensor, port.kind.scalar));
            let arrays = arrays.collect::<Result<Vec<_>>>()?;
            let names = Vec::from_iter(loaded.inputs.iter().map(|port| NSString::from_str(&port.name)));
            let values = Vec::from_iter(arrays.iter().map(|array| -> &AnyObject { array }));
            let features = NSDictionary::from_slices(&Vec::from_iter(names.iter().map(|name| &**name)), &values);
            // SAFETY: the values are multi-arrays, which a provider takes, and no other prediction is using the state.
            let results = unsafe {
                MLDictionaryFeatureProvider::initWithDictionary_error(MLDictionaryFeatureProvider::alloc(), &features)
                    .and_then(|provider| {
                        let provider = ProtocolObject::from_ref(&*provider);
                        match state {
                            Some(state) => loaded.model.predictionFromFeatures_usingState_error(provider, state),
                            None => loaded.model.predictionFromFeatures_error(provider),
                        }
                    })
            };
            let results = results.map_err(|cause| failed("run it", &cause))?;
            let output = |port: &Port| {
                // SAFETY: both calls give nil for what is not there.
                let array = unsafe {
                    results
                        .featureValueForName(&NSString::from_str(&port.name))
                        .and_then(|value| value.multiArrayValue())
                };
                arrays::to_tensor(
                    &*array.ok_or_else(|| error!(Runtime, "Core ML gave no `{}`; use the CPU device", port.name))?,
                )
            };
            loaded.outputs.iter().map(output).collect()
        })
    }
}
