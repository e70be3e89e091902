//! An open wgpu device. It creates buffers and pipelines, submits work, and turns wgpu's callbacks and panics into
//! errors.
#![allow(unsafe_code)]

use std::{
    collections::HashMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Mutex, OnceLock, PoisonError,
        atomic::{AtomicUsize, Ordering},
    },
};

use tokenmill_core::{Error, OptionName, Result, error};
use wgpu::{Buffer, BufferUsages, CommandEncoder, ComputePipeline, MapMode};

use crate::{
    Adapter, Features,
    completion::{TransferCheck, increment_pipeline},
    shader::Shader,
};

/// The size of `Slice` in `common.wgsl`.
pub(crate) const SLICE_BYTES: u32 = 8;

pub(crate) struct Context {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    name: String,
    errors: Arc<DeviceErrors>,
    pipelines: Mutex<HashMap<Shader, ComputePipeline>>,
    /// The pipeline that increments the [completion counter](crate::completion) at the end of each compute pass.
    pub increment: ComputePipeline,
    /// Created on the first transfer.
    transfers: Mutex<Option<TransferCheck>>,
    /// How many buffers, pipelines and bind groups have been created. Tests check that a warm step creates none.
    pub objects_created: AtomicUsize,
    pub submissions: AtomicUsize,
    /// Makes submissions drop their commands with no error, as Metal does when it fails them.
    #[cfg(test)]
    pub discards_commands: std::sync::atomic::AtomicBool,
}

#[derive(Default)]
struct DeviceErrors {
    lost: OnceLock<String>,
    /// The first error since the last check. Later ones are only its consequences.
    first: Mutex<Option<wgpu::Error>>,
}

impl Context {
    pub fn open(adapter: &Adapter, features: Features, is_timed: bool) -> Result<Self> {
        let optional_features = [
            (features.subgroups, wgpu::Features::SUBGROUP),
            (features.f16, wgpu::Features::SHADER_F16),
            (features.matrices, wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX),
            (is_timed, wgpu::Features::TIMESTAMP_QUERY),
        ];
        let mut required_features = wgpu::Features::IMMEDIATES;
        for (is_used, feature) in optional_features {
            required_features.set(feature, is_used);
        }
        let descriptor = wgpu::DeviceDescriptor {
            required_features,
            required_limits: adapter.raw.limits(),
            // SAFETY: only the matrix tile is experimental, and it loads and stores inside arrays of its own workgroup.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            // Larger buffers get allocations of their own. Packed into large blocks, they would waste up to half of each.
            memory_hints: wgpu::MemoryHints::Manual { suballocated_device_memory_block_size: 8 << 20..8 << 20 },
            ..Default::default()
        };
        let name = adapter.name.clone();
        // wgpu panics if a driver turns down a feature that it has offered.
        let request =
            AssertUnwindSafe(|| pollster::block_on(adapter.raw.request_device(&descriptor)).map_err(one_line));
        let opened = catch_unwind(request).unwrap_or_else(|_| Err(format!("it turned down the kernels {features}")));
        let (device, queue) = opened.map_err(|cause| {
            error!(Runtime, "cannot open {name} ({cause})")
                .remedy("update its driver, or use {} cpu", &[OptionName::Device])
        })?;

        let errors = Arc::<DeviceErrors>::default();
        let on_error = errors.clone();
        device.on_uncaptured_error(Arc::new(move |cause| {
            on_error.first.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(cause);
        }));
        let on_loss = errors.clone();
        device.set_device_lost_callback(move |reason, message| drop(on_loss.lost.set(format!("{reason:?} {message}"))));
        let context = Self {
            increment: increment_pipeline(&device),
            device,
            queue,
            name,
            errors,
            pipelines: Mutex::default(),
            transfers: Mutex::default(),
            objects_created: AtomicUsize::default(),
            submissions: AtomicUsize::default(),
            #[cfg(test)]
            discards_commands: false.into(),
        };
        context.check().map(|()| context)
    }

    /// Marks the device as lost, so that every later check fails, just as if the driver had reported the loss.
    pub fn lose(&self, cause: &str) {
        self.errors.lost.get_or_init(|| cause.to_owned());
    }

    /// Fails if the device is lost.
    pub fn check_not_lost(&self) -> Result<()> {
        self.errors.lost.get().map_or(Ok(()), |cause| Err(self.lost(cause)))
    }

    /// Reports what went wrong since the last call. A lost device stays lost.
    pub fn check(&self) -> Result<()> {
        let name = &self.name;
        let first_error = self.errors.first.lock().unwrap_or_else(PoisonError::into_inner).take();
        match (self.errors.lost.get(), first_error) {
            (None, None) => Ok(()),
            (Some(cause), _) => Err(self.lost(cause)),
            (_, Some(wgpu::Error::OutOfMemory { .. })) => Err(error!(Runtime, "{name} ran out of memory").remedy(
                "close what else uses it, or lower {}, {} or {}",
                &[OptionName::GpuLayers, OptionName::Context, OptionName::Parallel],
            )),
            (_, Some(cause)) => Err(self.refused(cause)),
        }
    }

    fn refused(&self, cause: impl ToString) -> Error {
        let name = &self.name;
        let cause = one_line(cause);
        error!(Runtime, "{name} refused some work ({cause})")
            .remedy("try {} plain, or use {} cpu", &[OptionName::GpuKernels, OptionName::Device])
    }

    /// Marks the device as lost, and returns the error for that.
    fn lost(&self, cause: impl ToString) -> Error {
        let name = &self.name;
        let cause = one_line(cause);
        self.lose(&cause);
        error!(Runtime, "the GPU {name} was lost ({cause}), as when its driver resets or its memory runs out").remedy(
            "try again, with fewer {} or with {} cpu if it recurs",
            &[OptionName::GpuLayers, OptionName::Device],
        )
    }

    /// Creates a zeroed buffer.
    pub fn buffer(&self, bytes: usize, usage: BufferUsages) -> Result<Buffer> {
        self.objects_created.fetch_add(1, Ordering::Relaxed);
        let size = bytes.max(1).next_multiple_of(16) as u64;
        let buffer =
            self.device.create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false });
        self.check().map(|()| buffer)
    }

    pub fn storage(&self, bytes: usize) -> Result<Buffer> {
        self.buffer(bytes, BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST)
    }

    pub fn readable(&self, bytes: usize) -> Result<Buffer> {
        self.buffer(bytes, BufferUsages::MAP_READ | BufferUsages::COPY_DST)
    }

    /// Compiles a shader, or returns its cached pipeline.
    pub fn pipeline(&self, shader: &Shader) -> Result<ComputePipeline> {
        let mut known = self.pipelines.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(pipeline) = known.get(shader) {
            return Ok(pipeline.clone());
        }
        self.objects_created.fetch_add(1, Ordering::Relaxed);
        let source =
            wgpu::ShaderModuleDescriptor { label: None, source: wgpu::ShaderSource::Wgsl(shader.source()?.into()) };
        let checks = wgpu::ShaderRuntimeChecks {
            force_loop_bounding: false,
            int_div_checks: false,
            ..wgpu::ShaderRuntimeChecks::checked()
        };
        // SAFETY: accesses are still checked. Every loop counts up to a size of the plan or of a checked batch, and every
        // divisor is such a size, a subgroup's size or a count of splits, none of which is 0.
        let module = unsafe { self.device.create_shader_module_trusted(source, checks) };
        if let Err(error) = self.check() {
            let causes = pollster::block_on(module.get_compilation_info()).messages;
            return Err(causes.first().map_or(error, |cause| self.refused(&cause.message)));
        }
        let entry = |(binding, read_only)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty: wgpu::BufferBindingType::Storage { read_only },
                has_dynamic_offset: false,
                min_binding_size: None,
            },
            count: None,
        };
        let entries = Vec::from_iter((0..).zip(shader.read_only()).map(entry));
        let group =
            self.device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries });
        let layout = wgpu::PipelineLayoutDescriptor {
            label: None,
            bind_group_layouts: &[Some(&group)],
            immediate_size: SLICE_BYTES,
        };
        let pipeline = self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: Some(&self.device.create_pipeline_layout(&layout)),
            module: &module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        });
        self.check()?;
        known.insert(shader.clone(), pipeline.clone());
        Ok(pipeline)
    }

    pub fn bind<'a>(&self, pipeline: &ComputePipeline, buffers: impl Iterator<Item = &'a Buffer>) -> wgpu::BindGroup {
        self.objects_created.fetch_add(1, Ordering::Relaxed);
        let entries = Vec::from_iter(
            (0..)
                .zip(buffers)
                .map(|(binding, buffer)| wgpu::BindGroupEntry { binding, resource: buffer.as_entire_binding() }),
        );
        self.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &pipeline.get_bind_group_layout(0),
            entries: &entries,
        })
    }

    pub fn record(&self, fill: impl FnOnce(&mut CommandEncoder)) -> wgpu::CommandBuffer {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        fill(&mut encoder);
        encoder.finish()
    }

    /// Submits commands. They must include a [completion counter](crate::completion), since a failure may go
    /// unreported.
    pub fn submit(&self, commands: wgpu::CommandBuffer) {
        self.submissions.fetch_add(1, Ordering::Relaxed);
        #[cfg(test)]
        let commands = if self.discards_commands.load(Ordering::Relaxed) { self.record(|_| {}) } else { commands };
        self.queue.submit([commands]);
    }

    /// Runs the queue's pending writes and some copies, and fails unless the completion counter shows that they ran.
    pub fn transfer(&self, copies: impl FnOnce(&mut CommandEncoder)) -> Result<()> {
        let mut slot = self.transfers.lock().unwrap_or_else(PoisonError::into_inner);
        let transfers = match &mut *slot {
            Some(transfers) => transfers,
            empty => empty.insert(TransferCheck::new(self)?),
        };
        transfers.submit(self, copies)
    }

    /// Like [`Self::transfer`], for the pending writes alone.
    pub fn flush(&self) -> Result<()> {
        self.transfer(|_| {})
    }

    /// Starts to map a buffer, which finishes during the next [wait](Self::wait). If mapping fails, the later access
    /// fails.
    pub fn map(&self, buffer: &Buffer, mode: MapMode) {
        buffer.map_async(mode, .., drop);
    }

    /// Waits for all submitted work.
    pub fn wait(&self) -> Result<()> {
        // `wgpu::Device::poll` panics if the device is lost, so this polls through wgpu-core.
        let polled = self.device.as_core().map(|device| device.poll(wgpu::wgt::PollType::wait_indefinitely()));
        self.check()?;
        polled.transpose().map(drop).map_err(|cause| self.lost(cause))
    }

    /// Waits for a buffer that is being [mapped](Self::map), passes its bytes to `take`, and unmaps it.
    pub fn read<T>(&self, buffer: &Buffer, take: impl FnOnce(&[u8]) -> T) -> Result<T> {
        let result = self
            .wait()
            .and_then(|()| buffer.get_mapped_range(..).map_err(|cause| self.lost(cause)))
            .map(|bytes| take(&bytes));
        buffer.unmap();
        let unmapped = self.check();
        result.and_then(|value| unmapped.map(|()| value))
    }

    /// Copies bytes into a buffer that is mapped for writing.
    pub fn write(&self, buffer: &Buffer, at: usize, bytes: &[u8]) -> Result<()> {
        if !bytes.is_empty() {
            let view = buffer.get_mapped_range_mut(at as u64..(at + bytes.len()) as u64);
            view.map_err(|cause| self.check().err().unwrap_or_else(|| self.lost(cause)))?.copy_from_slice(bytes);
        }
        Ok(())
    }
}

fn one_line(text: impl ToString) -> String {
    Vec::from_iter(text.to_string().split_whitespace().take(100)).join(" ")
}
