//! Direct calls to Vulkan, Metal and DirectX 12, for what wgpu does not expose.
#![allow(unsafe_code)]

#[derive(Default)]
pub(crate) struct DriverInfo {
    pub free_memory: Option<u64>,
    /// Whether the GPU has an accelerated dot product of four signed bytes (DP4A).
    pub has_fast_dot: bool,
}

#[cfg(target_vendor = "apple")]
pub(crate) fn vulkan() -> Option<wgpu::Instance> {
    None
}

/// A Vulkan instance without window system extensions. With them, drivers connect to the display, and complain on
/// stderr if there is none.
#[cfg(not(target_vendor = "apple"))]
pub(crate) fn vulkan() -> Option<wgpu::Instance> {
    use ash::khr;
    use wgpu::hal::{InstanceDescriptor, api::Vulkan, vulkan};

    let descriptor = InstanceDescriptor {
        name: "tokenmill",
        flags: wgpu::InstanceFlags::DISCARD_HAL_LABELS,
        memory_budget_thresholds: Default::default(),
        backend_options: Default::default(),
        telemetry: None,
        display: None,
    };
    let windowless = Box::new(|arguments: vulkan::CreateInstanceCallbackArgs| {
        let windows = [khr::wayland_surface::NAME, khr::xcb_surface::NAME, khr::xlib_surface::NAME];
        arguments.extensions.retain(|name| !windows.contains(name));
    });
    // SAFETY: this leaves wgpu as a driver without those extensions would. It looks for each before it makes a surface.
    let instance = unsafe { vulkan::Instance::init_with_callback(&descriptor, Some(windowless)) }.ok()?;
    // SAFETY: it was made just now, and nothing else has it.
    Some(unsafe { wgpu::Instance::from_hal::<Vulkan>(instance) })
}

#[cfg(target_vendor = "apple")]
pub(crate) fn driver_info(adapter: &wgpu::Adapter) -> DriverInfo {
    use objc2_metal::MTLDevice;

    // SAFETY: the handle is only asked for figures, and is not destroyed.
    let Some(metal) = (unsafe { adapter.as_hal::<wgpu::hal::api::Metal>() }) else { return DriverInfo::default() };
    let device = metal.raw_device();
    let free = device.recommendedMaxWorkingSetSize().saturating_sub(device.currentAllocatedSize() as u64);
    DriverInfo { free_memory: Some(free), has_fast_dot: false }
}

#[cfg(not(target_vendor = "apple"))]
pub(crate) fn driver_info(adapter: &wgpu::Adapter) -> DriverInfo {
    #[cfg(windows)]
    // SAFETY: the handle is only asked for figures, and is not destroyed.
    if let Some(dx12) = unsafe { adapter.as_hal::<wgpu::hal::api::Dx12>() } {
        // The default group of segments is the adapter's local memory.
        let memory = dx12.raw_adapter().query_video_memory_info(Default::default()).ok();
        return DriverInfo {
            free_memory: memory.map(|it| it.Budget.saturating_sub(it.CurrentUsage)),
            has_fast_dot: false,
        };
    }
    // SAFETY: the handle is only asked for figures, and is not destroyed.
    unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }.map(|vulkan| vulkan_driver_info(&vulkan)).unwrap_or_default()
}

#[cfg(not(target_vendor = "apple"))]
fn vulkan_driver_info(adapter: &wgpu::hal::vulkan::Adapter) -> DriverInfo {
    use ash::{ext, khr, vk};

    let instance = adapter.shared_instance();
    let device = adapter.raw_physical_device();
    let capabilities = adapter.physical_device_capabilities();
    let version = instance.instance_api_version().min(capabilities.properties().api_version);
    if version < vk::API_VERSION_1_1 {
        return DriverInfo::default();
    }
    let mut dot = vk::PhysicalDeviceShaderIntegerDotProductProperties::default();
    if version >= vk::API_VERSION_1_3 || capabilities.supports_extension(khr::shader_integer_dot_product::NAME) {
        let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut dot);
        // SAFETY: the adapter keeps both handles alive, and it has this call and the chained structure.
        unsafe { instance.raw_instance().get_physical_device_properties2(device, &mut properties) };
    }

    let has_budget = capabilities.supports_extension(ext::memory_budget::NAME);
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut memory = vk::PhysicalDeviceMemoryProperties2::default();
    if has_budget {
        memory = memory.push_next(&mut budget);
    }
    // SAFETY: as above.
    unsafe { instance.raw_instance().get_physical_device_memory_properties2(device, &mut memory) };
    let heaps = memory.memory_properties;
    let local = heaps
        .memory_heaps_as_slice()
        .iter()
        .enumerate()
        .filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    let free = local.map(|(index, heap)| {
        if has_budget { budget.heap_budget[index].saturating_sub(budget.heap_usage[index]) } else { heap.size }
    });
    DriverInfo {
        free_memory: free.max(),
        has_fast_dot: dot.integer_dot_product4x8_bit_packed_signed_accelerated == vk::TRUE,
    }
}
