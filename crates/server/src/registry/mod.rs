//! Which models a server has. They are either fixed at its start, or all those on the machine, loaded on request.

mod catalog;
mod keep_alive;
mod listing;
mod load;
mod pool;
mod spec;

use std::sync::Arc;

pub use catalog::Catalog;
pub use keep_alive::KeepAlive;
pub use listing::{ListedModel, ModelDetails, Status};
pub use pool::{Lease, LoadingModel};
use pool::{Pool, PoolOwner};
pub use spec::ModelSpec;

use crate::{
    error::Result,
    inference::{ModelKind, ServedModel, choose_model, requested_name, wrong_kind},
    json::JsonField,
    logger::Logger,
};

/// The models of a server.
pub enum Registry {
    /// These stay loaded, and there are no others.
    Fixed(Vec<Arc<ServedModel>>),
    /// Each is loaded at its first request.
    OnRequest(Box<OnRequest>),
}

/// The models that could be loaded, and those that are.
pub struct OnRequest {
    pub(crate) catalog: Catalog,
    pub(crate) pool: PoolOwner,
}

/// The model that a request has chosen.
pub(crate) enum Chosen {
    Ready(Lease),
    Loading(LoadingModel),
}

impl Registry {
    /// For models that have been loaded already.
    pub fn fixed(models: Vec<ServedModel>) -> Self {
        Self::Fixed(models.into_iter().map(Arc::new).collect())
    }

    /// For the models of a catalog. Each admits `capacity` replies at once.
    pub fn on_request(catalog: Catalog, capacity: usize, logger: &'static dyn Logger) -> std::io::Result<Self> {
        Ok(Self::OnRequest(Box::new(OnRequest { catalog, pool: Pool::start(capacity, logger)? })))
    }

    pub(crate) fn loaded(&self) -> Vec<Arc<ServedModel>> {
        match self {
            Self::Fixed(models) => models.clone(),
            Self::OnRequest(models) => models.pool.loaded().into_iter().map(|(served, _)| served).collect(),
        }
    }

    /// The loaded models, as `/api/ps` lists them.
    pub(crate) fn running(&self) -> Vec<ListedModel> {
        match self {
            Self::Fixed(models) => models.iter().map(|served| ListedModel::of(served, None)).collect(),
            Self::OnRequest(models) => {
                models.pool.loaded().iter().map(|(served, expires)| ListedModel::of(served, *expires)).collect()
            }
        }
    }

    /// All that a request may name, with the default first. It reads the disk.
    pub(crate) fn list(&self) -> Vec<ListedModel> {
        let Self::OnRequest(models) = self else { return self.running() };
        let running = self.running();
        let with_status = |listed: ListedModel| match running.iter().find(|loaded| loaded.name == listed.name) {
            Some(loaded) => ListedModel { modified: listed.modified, ..loaded.clone() },
            None if models.pool.is_loading(&listed.name) => ListedModel { status: Status::Loading, ..listed },
            None => listed,
        };
        models.catalog.list().into_iter().map(with_status).collect()
    }

    /// Describes the model that a body names, without loading it. It reads the disk.
    pub(crate) fn details(&self, body: &JsonField, kind: ModelKind) -> Result<ModelDetails> {
        match self {
            Self::Fixed(models) => Ok(ModelDetails::of(choose_model(models, body, kind)?)),
            Self::OnRequest(models) => {
                let spec = models.find(body, kind)?;
                let is_current = models.pool.spec_of(&spec.name).is_some_and(|loaded| loaded.files == spec.files);
                match self.loaded().iter().find(|served| is_current && served.name == spec.name) {
                    Some(served) => Ok(ModelDetails::of(served)),
                    None => models.catalog.details(&spec),
                }
            }
        }
    }

    /// The model that a body names, which starts to load if it must. It reads the disk.
    pub(crate) fn choose(&self, body: &JsonField, kind: ModelKind) -> Result<Chosen> {
        match self {
            Self::Fixed(models) => Ok(Chosen::Ready(Lease::fixed(choose_model(models, body, kind)?.clone()))),
            Self::OnRequest(models) => {
                let keep_alive = KeepAlive::read(body)?;
                Ok(models.pool.lease(models.find(body, kind)?, keep_alive))
            }
        }
    }
}

impl OnRequest {
    /// Unloads the model that a body names, even if its files have been deleted. Returns its name.
    pub(crate) fn stop(&self, body: &JsonField) -> Result<String> {
        let in_pool = requested_name(body, ModelKind::Any)?.1.and_then(|name| self.pool.spec_of(name));
        let spec = in_pool.map_or_else(|| self.find(body, ModelKind::Any), Ok)?;
        self.pool.stop(&spec.name);
        Ok(spec.name.clone())
    }

    /// The model that a body names, or else the default for its route, with its options fitted to it.
    fn find(&self, body: &JsonField, kind: ModelKind) -> Result<Arc<ModelSpec>> {
        let (field, name) = requested_name(body, kind)?;
        // Most requests name a loaded model in full, and need no search of all the stores.
        let in_pool =
            name.and_then(|name| self.pool.spec_of(name)).filter(|spec| spec.locate().as_ref() == Some(&spec.files));
        let spec = match (in_pool, name) {
            (Some(spec), _) => Some(spec),
            (None, Some(name)) => Some(self.catalog.find(name)?),
            (None, None) => self.catalog.default_for(kind),
        };
        if let Some(spec) = spec
            && kind.is_met_by(&self.catalog.describe(&spec)?.info)
        {
            return Ok(spec);
        }
        let other = self.catalog.list().into_iter().find(|listed| kind.is_met_by(&listed.info));
        Err(wrong_kind(&field, kind, other.as_ref().map(|listed| &*listed.name)))
    }
}
