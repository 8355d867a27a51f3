//! Bearer tokens. Each is an owner, and only its hash is kept.
//!
//! A *user's token* is the exception. It acts for a user of the host, and its secret is derived
//! from its key, so that they can ask for it again.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use ring::hmac;
use sha2::{Digest, Sha256};
use tokio::sync::RwLock;
use tokio_util::sync::CancellationToken;

use super::{Caller, NoticeReader};
use crate::engine::{Code, Engine, Member, Owner, Result, Store, Token, blocking};

const MAX_NAME: usize = 64;
/// With a uid, the name of a user's token. No other token's name may start so.
const USER_PREFIX: &str = "_uid-";
/// Older E2B SDKs refuse a key that is not this and lower-case hex.
const SECRET_PREFIX: &str = "e2b_";

pub struct Tokens {
    /// A single host's.
    by_name: RwLock<BTreeMap<String, Token>>,
    store: Arc<Store>,
    /// If there is one, it has the tokens.
    cluster: Option<Arc<Member>>,
}

/// The holder of a token.
#[derive(Clone)]
pub struct Bearer {
    pub name: String,
    key: hmac::Key,
    /// They have come by a link to the console that an administrator has asked for.
    pub(super) is_admin: bool,
}

/// What a token for one sandbox or volume opens.
#[derive(Clone, Copy)]
pub enum Scope {
    /// Its commands and files.
    Access,
    /// Its ports.
    Traffic,
    /// A volume's files.
    Volume,
}

impl Scope {
    pub(super) fn signed_text(self, id: &str) -> String {
        match self {
            Self::Access => format!("access to {id}"),
            Self::Traffic => format!("traffic to {id}"),
            Self::Volume => format!("files of {id}"),
        }
    }
}

impl Bearer {
    pub(super) fn of(token: &Token) -> Self {
        Self {
            name: token.name.clone(),
            key: hmac::Key::new(hmac::HMAC_SHA256, token.key.as_bytes()),
            is_admin: false,
        }
    }

    pub fn owner(&self) -> Owner {
        user_of(&self.name).map_or_else(|| Owner::Token(self.name.clone()), Owner::Uid)
    }

    pub fn caller(&self, reader: NoticeReader, cancel: CancellationToken) -> Caller {
        Caller { owner: self.owner(), bearer: Some(self.clone()), reader, cancel }
    }

    /// A token for one sandbox, which is stored nowhere and lasts as long as this one.
    pub fn sandbox_token(&self, scope: Scope, id: &str) -> String {
        format!("{}.{}", self.name, self.sign(&scope.signed_text(id)))
    }

    pub fn sign(&self, text: &str) -> String {
        hex::encode(hmac::sign(&self.key, text.as_bytes()))
    }

    pub(super) fn has_signed(&self, text: &str, signature: &str) -> bool {
        hex::decode(signature)
            .is_ok_and(|tag| hmac::verify(&self.key, text.as_bytes(), &tag).is_ok())
    }
}

impl Tokens {
    pub fn load(engine: &Engine) -> anyhow::Result<Self> {
        let (store, cluster) = (engine.storage.store.clone(), engine.cluster().cloned());
        let tokens = store.tokens()?.into_iter().map(|token| (token.name.clone(), token));
        Ok(Self { by_name: RwLock::new(tokens.collect()), store, cluster })
    }

    /// Hashes are compared, so the time that this takes tells nothing of a secret.
    pub async fn with_secret(&self, secret: &str) -> Option<Bearer> {
        let hash = hash(secret);
        self.find(|token| token.hash == hash).await.first().map(Bearer::of)
    }

    pub async fn named(&self, name: &str) -> Option<Bearer> {
        self.get(name).await.as_ref().map(Bearer::of)
    }

    pub async fn all(&self) -> Vec<Token> {
        self.find(|_| true).await
    }

    /// Returns it with its secret.
    pub async fn create(&self, name: String, replace: bool) -> Result<(Token, String)> {
        check_name(&name)?;
        let secret = format!("{SECRET_PREFIX}{}", random());
        let token =
            Token { name, hash: hash(&secret), key: random(), created_at: Timestamp::now() };
        if !self.save(token.clone(), replace).await? {
            let name = token.name;
            let taken =
                format!("there is a token {name} already; choose another name, or pass --replace");
            return Err(Code::Conflict.because(taken));
        }
        Ok((token, secret))
    }

    /// Makes the user's token if they have none.
    pub async fn secret_of_user(&self, uid: u32) -> Result<String> {
        let secret = |token: &Token| format!("{SECRET_PREFIX}{}", Bearer::of(token).sign("secret"));
        let name = format!("{USER_PREFIX}{uid}");
        loop {
            if let Some(token) = self.get(&name).await {
                return Ok(secret(&token));
            }
            let (name, created_at) = (name.clone(), Timestamp::now());
            let token = Token { name, hash: String::new(), key: random(), created_at };
            self.save(Token { hash: hash(&secret(&token)), ..token }, false).await?;
        }
    }

    /// Users' tokens stay out of a backup, which would give their secrets away.
    pub async fn for_backup(&self) -> Vec<Token> {
        self.all().await.into_iter().filter(|token| user_of(&token.name).is_none()).collect()
    }

    /// Adds one from a backup, unless its name is taken. Returns a note on who has gained access.
    pub async fn restore(&self, token: Token) -> Result<Option<String>> {
        check_name(&token.name)?;
        let name = &token.name;
        if self.save(token.clone(), false).await? {
            return Ok(Some(format!(
                "the token {name} works again; `cryobox token rm` revokes it"
            )));
        }
        let clash = format!("this host's token {name} is not the backup's, and owns what that did");
        Ok(self.get(name).await.is_some_and(|ours| ours.hash != token.hash).then_some(clash))
    }

    pub async fn remove(&self, name: String) -> Result<Token> {
        let token = self.get(&name).await.ok_or_else(|| {
            Code::NotFound.because(format!("there is no token {name:?}; see `cryobox token ls`"))
        })?;
        if let Some(cluster) = &self.cluster {
            return cluster.remove_token(&name).await.map(|()| token);
        }
        let (mut tokens, store) = (self.by_name.write().await, self.store.clone());
        blocking(move || Ok(store.remove_token(&name)?)).await?;
        tokens.remove(&token.name);
        Ok(token)
    }

    async fn get(&self, name: &str) -> Option<Token> {
        self.find(|token| token.name == name).await.pop()
    }

    async fn find(&self, is_wanted: impl Fn(&Token) -> bool) -> Vec<Token> {
        match &self.cluster {
            Some(cluster) => cluster.find_tokens(is_wanted),
            None => {
                self.by_name.read().await.values().filter(|it| is_wanted(it)).cloned().collect()
            }
        }
    }

    /// Returns false if the name is taken, and not to be replaced.
    async fn save(&self, token: Token, replace: bool) -> Result<bool> {
        if let Some(cluster) = &self.cluster {
            return cluster.save_token(token, replace).await;
        }
        let (mut tokens, store) = (self.by_name.write().await, self.store.clone());
        if tokens.contains_key(&token.name) && !replace {
            return Ok(false);
        }
        let token = blocking(move || Ok(store.save_token(&token).map(|()| token)?)).await?;
        tokens.insert(token.name.clone(), token);
        Ok(true)
    }
}

/// The user for whom the token of this name acts.
pub fn user_of(name: &str) -> Option<u32> {
    name.strip_prefix(USER_PREFIX)?.parse().ok()
}

fn random() -> String {
    hex::encode(rand::random::<[u8; 32]>())
}

fn check_name(name: &str) -> Result<()> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    let starts_well = name.starts_with(|c: char| c.is_ascii_alphanumeric());
    if !starts_well || name.len() > MAX_NAME || !name.chars().all(is_plain) {
        return Err(Code::InvalidArgument.because(format!(
            "a token's name has up to {MAX_NAME} letters, digits and ._-, and starts with a letter \
             or digit; choose another"
        )));
    }
    Ok(())
}

fn hash(secret: &str) -> String {
    hex::encode(Sha256::digest(secret))
}
