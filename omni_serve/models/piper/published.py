"""The voices of rhasspy/piper-voices, for where its `voices.json` cannot or may not be fetched."""

_NAMES = """
af_ZA-google-medium:9 ar_JO-clartts-medium ar_JO-kareem-low ar_JO-kareem-medium bg_BG-dimitar-medium
bn_BD-google-medium:16 ca_ES-upc_ona-medium ca_ES-upc_ona-x_low ca_ES-upc_pau-x_low cs_CZ-jirka-low
cs_CZ-jirka-medium cs_CZ-kasandra-medium cy_GB-bu_tts-medium:7 cy_GB-gwryw_gogleddol-medium
da_DK-talesyntese-medium de_DE-eva_k-x_low de_DE-karlsson-low de_DE-kerstin-low de_DE-kerstin-medium
de_DE-mls-medium:236 de_DE-pavoque-low de_DE-ramona-low de_DE-thorsten-high de_DE-thorsten-low
de_DE-thorsten-medium de_DE-thorsten_emotional-medium:8 el_GR-joy-medium el_GR-rapunzelina-low
el_GR-rapunzelina-medium en_GB-alan-low en_GB-alan-medium en_GB-alba-medium en_GB-aru-medium:12
en_GB-cori-high en_GB-cori-medium en_GB-jenny_dioco-medium en_GB-northern_english_male-medium
en_GB-semaine-medium:4 en_GB-southern_english_female-low en_GB-vctk-medium:109 en_US-amy-low
en_US-amy-medium en_US-arctic-medium:18 en_US-bryce-medium en_US-danny-low en_US-hfc_female-medium
en_US-hfc_male-medium en_US-hifi_tts_92-medium en_US-joe-medium en_US-john-medium en_US-kathleen-low
en_US-kathleen-medium en_US-kristin-medium en_US-kusal-medium en_US-l2arctic-medium:24
en_US-lessac-high en_US-lessac-low en_US-lessac-medium en_US-libritts-high:904
en_US-libritts_r-medium:904 en_US-ljspeech-high en_US-ljspeech-medium en_US-mike-medium
en_US-norman-medium en_US-reza_ibrahim-medium en_US-ryan-high en_US-ryan-low en_US-ryan-medium
en_US-sam-medium es_AR-daniela-high es_ES-carlfm-x_low es_ES-davefx-medium es_ES-mls_10246-low
es_ES-mls_9972-low es_ES-sharvard-medium:2 es_MX-ald-medium es_MX-ald-x_low es_MX-claude-high
et_EE-news-medium:4 eu_ES-antton-medium eu_ES-maider-medium fa_IR-amir-medium fa_IR-ganji-medium
fa_IR-ganji_adabi-medium fa_IR-gyro-medium fa_IR-magnoliasis-medium fa_IR-reza_ibrahim-medium
fi_FI-harri-low fi_FI-harri-medium fr_FR-gilles-low fr_FR-mls-medium:125 fr_FR-mls_1840-low
fr_FR-siwis-low fr_FR-siwis-medium fr_FR-tom-medium fr_FR-upmc-medium:2 gu_IN-google-medium:35
he_IL-saspeech-medium hi_IN-pratham-medium hi_IN-priyamvada-medium hi_IN-rohan-medium
hu_HU-anna-medium hu_HU-berta-medium hu_HU-imre-medium hy_AM-gor-medium id_ID-news_tts-medium
is_IS-bui-medium is_IS-salka-medium is_IS-steinn-medium is_IS-ugla-medium it_IT-paola-medium
it_IT-riccardo-x_low it_IT-serena-high it_IT-serena-medium ja_JP-hi_fi_captain-medium:2
ka_GE-natia-medium kk_KZ-iseke-x_low kk_KZ-issai-high:6 kk_KZ-raya-x_low kn_IN-google-medium:45
ko_KR-kss-medium ku_TR-berfin_renas-medium:2 lb_LU-marylux-medium lt_LT-ingute-medium
lt_LT-reginute1-medium lv_LV-aivars-medium ml_IN-arjun-medium ml_IN-meera-medium
mr_IN-google-medium:9 ne_NP-chitwan-medium ne_NP-google-medium:18 ne_NP-google-x_low:18
nl_BE-flemishguy-medium nl_BE-nathalie-medium nl_BE-nathalie-x_low nl_BE-rdh-medium nl_BE-rdh-x_low
nl_NL-alex-medium nl_NL-mls-medium:52 nl_NL-mls_5809-low nl_NL-mls_7432-low nl_NL-pim-medium
nl_NL-ronnie-medium no_NO-nvcc-medium:10 no_NO-talesyntese-medium pl_PL-bass-high
pl_PL-darkman-medium pl_PL-gosia-medium pl_PL-mc_speech-medium pl_PL-mls_6892-low pt_BR-cadu-medium
pt_BR-edresson-low pt_BR-faber-medium pt_BR-jeff-medium pt_PT-tugão-medium ro_RO-mihai-medium
ru_RU-denis-medium ru_RU-dmitri-medium ru_RU-irina-medium ru_RU-ruslan-medium si_LK-google-medium:11
sk_SK-lili-medium sl_SI-artur-medium sq_AL-edon-medium sr_RS-serbski_institut-medium:2
sv_SE-alma-medium sv_SE-lisa-medium sv_SE-nst-medium sw_CD-lanfrica-medium ta_IN-google-medium:40
te_IN-maya-medium te_IN-padmavathi-medium te_IN-venkatesh-medium th_TH-tsync2-medium
tr_TR-dfki-medium uk_UA-lada-medium uk_UA-lada-x_low uk_UA-mykyta-high uk_UA-oleksa-high
uk_UA-tetiana-high uk_UA-ukrainian_tts-medium:3 ur_PK-aegis_female-medium ur_PK-fasih-medium
uz_UZ-cv30fd02-medium vi_VN-25hours_single-low vi_VN-vais1000-medium vi_VN-vivos-x_low:65
zh_CN-chaowen-medium zh_CN-huayan-medium zh_CN-huayan-x_low zh_CN-xiao_ya-medium
"""
"""A colon and a number follow the name of a voice that has several speakers."""

UNSUPPORTED = frozenset(
    {
        "ja_JP-hi_fi_captain-medium",
        "th_TH-tsync2-medium",
        "zh_CN-chaowen-medium",
        "zh_CN-xiao_ya-medium",
    }
)
"""These are never suggested. Their languages have a `phoneme_type` of their own, which is refused,
and the index does not say which voices have it."""


def speakers_by_name() -> dict[str, int]:
    """Each voice's name, with its number of speakers."""
    speakers = {}
    for entry in _NAMES.split():
        name, _, count = entry.partition(":")
        speakers[name] = int(count or 1)
    return speakers
