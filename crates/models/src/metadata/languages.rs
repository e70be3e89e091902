//! The languages that speech models know, by code and by English name, and how their text is spaced.

use tokenmill_core::{Field, Result, error};

/// Whisper's, in the order of its tokens, and Qwen3-ASR's name for Tagalog.
const LANGUAGES: &str = "en English,zh Chinese,de German,es Spanish,ru Russian,ko Korean,fr French,ja Japanese,\
    pt Portuguese,tr Turkish,pl Polish,ca Catalan,nl Dutch,ar Arabic,sv Swedish,it Italian,id Indonesian,hi Hindi,\
    fi Finnish,vi Vietnamese,he Hebrew,uk Ukrainian,el Greek,ms Malay,cs Czech,ro Romanian,da Danish,hu Hungarian,\
    ta Tamil,no Norwegian,th Thai,ur Urdu,hr Croatian,bg Bulgarian,lt Lithuanian,la Latin,mi Maori,ml Malayalam,cy Welsh,\
    sk Slovak,te Telugu,fa Persian,lv Latvian,bn Bengali,sr Serbian,az Azerbaijani,sl Slovenian,kn Kannada,et Estonian,\
    mk Macedonian,br Breton,eu Basque,is Icelandic,hy Armenian,ne Nepali,mn Mongolian,bs Bosnian,kk Kazakh,sq Albanian,\
    sw Swahili,gl Galician,mr Marathi,pa Punjabi,si Sinhala,km Khmer,sn Shona,yo Yoruba,so Somali,af Afrikaans,oc Occitan,\
    ka Georgian,be Belarusian,tg Tajik,sd Sindhi,gu Gujarati,am Amharic,yi Yiddish,lo Lao,uz Uzbek,fo Faroese,\
    ht Haitian Creole,ps Pashto,tk Turkmen,nn Nynorsk,mt Maltese,sa Sanskrit,lb Luxembourgish,my Myanmar,bo Tibetan,\
    tl Tagalog,mg Malagasy,as Assamese,tt Tatar,haw Hawaiian,ln Lingala,ha Hausa,ba Bashkir,jw Javanese,su Sundanese,\
    yue Cantonese,fil Filipino";

/// Other names that Transformers takes.
const ALIASES: &str = "my Burmese,ca Valencian,nl Flemish,ht Haitian,lb Letzeburgesch,ps Pushto,pa Panjabi,ro Moldavian,\
    ro Moldovan,si Sinhalese,es Castilian,zh Mandarin";

/// A spoken language.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Language {
    /// Its code, such as `de`.
    pub code: &'static str,
    /// Its English name.
    pub name: &'static str,
}

impl Language {
    /// Every language, with Whisper's first and in the order of its tokens.
    pub fn all() -> impl Iterator<Item = Self> {
        Self::listed(LANGUAGES)
    }

    fn listed(list: &'static str) -> impl Iterator<Item = Self> {
        list.split(',').filter_map(|entry| entry.split_once(' ')).map(|(code, name)| Self { code, name })
    }

    /// It takes a code, a locale such as `en-US`, or a name, in any letter case.
    pub fn find(text: &str) -> Option<Self> {
        let word = text.trim().split(['-', '_']).next()?;
        let word = Self::listed(ALIASES).find(|alias| alias.name.eq_ignore_ascii_case(word)).map_or(word, |it| it.code);
        Self::all().find(|language| [language.code, language.name].iter().any(|own| own.eq_ignore_ascii_case(word)))
    }

    /// The same language as a model knows it.
    pub fn among(self, known: &[Self]) -> Result<Self> {
        let is_tagalog = |language: &Self| matches!(language.code, "tl" | "fil");
        let found = known.iter().find(|&own| *own == self || (is_tagalog(own) && is_tagalog(&self)));
        found.copied().ok_or_else(|| {
            let codes = Vec::from_iter(known.iter().map(|language| language.code)).join(", ");
            error!(
                InvalidInput,
                "this model does not know the language {}; use another model, or one of: {codes}", self.name
            )
            .about(Field::Language)
        })
    }
}

/// What stands between a segment's text and that before it. Thai, Lao, Burmese, Chinese and Japanese have no spaces.
pub fn gap_before(text: &str) -> &'static str {
    let is_unspaced =
        |first| matches!(first, '\u{e00}'..='\u{109f}' | '\u{3000}'..='\u{9fff}' | '\u{ff00}'..='\u{ffef}');
    if text.starts_with(is_unspaced) { "" } else { " " }
}
