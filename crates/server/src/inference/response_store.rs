//! Keeps the latest responses of `/v1/responses` in memory, for `previous_response_id`. The oldest go first.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use crate::json::MAX_BODY_BYTES;

/// The limit for all stored responses together.
const ALL_BYTES: usize = 128 << 20;

/// What an entry takes beside its texts, for itself and for each output item.
const OVERHEAD_BYTES: usize = 512;

/// A response with its whole conversation, so that it does not depend on earlier ones being kept. All of it is JSON text.
pub struct StoredResponse {
    pub id: String,
    /// All the items before its output, with commas between them.
    pub input: String,
    /// The id and the text of each output item.
    pub output: Vec<(String, String)>,
    /// The response as the client got it.
    pub body: String,
}

impl StoredResponse {
    fn bytes(&self) -> usize {
        let output: usize = self.output.iter().map(|(_, item)| item.len() + OVERHEAD_BYTES).sum();
        self.input.len() + self.body.len() + output + OVERHEAD_BYTES
    }

    /// Its own id, and those of its output items.
    fn ids(&self) -> impl Iterator<Item = &String> {
        self.output.iter().map(|(id, _)| id).chain([&self.id])
    }
}

pub struct ResponseStore(Mutex<Entries>);

struct Entries {
    /// Each response with its owner, under each of its ids.
    by_id: HashMap<String, (Option<String>, Arc<StoredResponse>)>,
    oldest_first: VecDeque<Arc<StoredResponse>>,
    free_bytes: usize,
}

impl Default for ResponseStore {
    fn default() -> Self {
        Self::holding(ALL_BYTES)
    }
}

impl ResponseStore {
    fn holding(free_bytes: usize) -> Self {
        Self(Mutex::new(Entries { by_id: HashMap::new(), oldest_first: VecDeque::new(), free_bytes }))
    }

    /// The view of a client. `owner` is the digest of its API key, if it has one.
    pub fn of(self: &Arc<Self>, owner: Option<String>) -> OwnResponses {
        OwnResponses { store: self.clone(), owner }
    }
}

impl Entries {
    fn forget(&mut self, response: &StoredResponse) {
        self.free_bytes += response.bytes();
        for id in response.ids() {
            self.by_id.remove(id);
        }
    }
}

/// The stored responses of one API key. No other key can read or delete them.
#[derive(Clone)]
pub struct OwnResponses {
    store: Arc<ResponseStore>,
    owner: Option<String>,
}

impl OwnResponses {
    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.store.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns whether it was stored, which one that is larger than a request may be is not.
    pub fn insert(&self, response: StoredResponse) -> bool {
        let bytes = response.bytes();
        if bytes > MAX_BODY_BYTES {
            return false;
        }
        let mut entries = self.entries();
        while entries.free_bytes < bytes {
            let Some(oldest) = entries.oldest_first.pop_front() else { return false };
            entries.forget(&oldest);
        }
        let response = Arc::new(response);
        entries.free_bytes -= bytes;
        entries.by_id.extend(response.ids().map(|id| (id.clone(), (self.owner.clone(), response.clone()))));
        entries.oldest_first.push_back(response);
        true
    }

    fn with_id(&self, id: &str) -> Option<Arc<StoredResponse>> {
        self.entries().by_id.get(id).filter(|(owner, _)| *owner == self.owner).map(|(_, response)| response.clone())
    }

    pub fn get(&self, id: &str) -> Option<Arc<StoredResponse>> {
        self.with_id(id).filter(|response| response.id == id)
    }

    /// The text of the output item with this id.
    pub fn item(&self, id: &str) -> Option<String> {
        self.with_id(id)?.output.iter().find(|(own, _)| own == id).map(|(_, item)| item.clone())
    }

    /// Returns whether there was such a response.
    pub fn delete(&self, id: &str) -> bool {
        let Some(response) = self.get(id) else { return false };
        let mut entries = self.entries();
        let Some(index) = entries.oldest_first.iter().rposition(|own| Arc::ptr_eq(own, &response)) else {
            return false;
        };
        entries.oldest_first.remove(index);
        entries.forget(&response);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_responses_make_room() {
        let own = Arc::new(ResponseStore::holding(35_000)).of(None);
        let insert = |id: &str| {
            let output = vec![(format!("item_{id}"), "{}".into())];
            assert!(own.insert(StoredResponse {
                id: id.into(),
                input: " ".repeat(10_000),
                output,
                body: String::new()
            }));
        };
        let kept = || String::from_iter(["a", "b", "c", "d", "e"].into_iter().filter(|id| own.get(id).is_some()));
        ["a", "b", "c", "d"].into_iter().for_each(insert);
        assert_eq!((kept(), own.item("item_a"), own.item("item_b")), ("bcd".into(), None, Some("{}".into())));
        assert!(own.delete("c") && !own.delete("c") && !own.delete("item_b"));
        insert("e");
        assert_eq!(kept(), "bde");
    }
}
