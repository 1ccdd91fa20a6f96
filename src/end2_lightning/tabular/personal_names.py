"""Common given names and surnames, by which a column of personal names is recognized.

The lists need not be complete: a column matches if a fraction of its values contains one. Names that are also
common words or locations, such as May, Brown or Jordan, are omitted. All are in lower case, without diacritics.
"""

import itertools
import re
import unicodedata

_GIVEN_NAMES = """
    aaron abdul abdullah abigail adam adrian agnes agnieszka ahmad ahmed aiko aisha akira alan albert alberto alejandro
    alessandro alex alexander alexandra alexei alfred ali alice alicia amanda amelia amina amir amit amy ana anders
    andrea andreas andrew andrzej angela anil anita anja ann anna anne anthony antoine antonio arjun arthur ashley
    astrid ava ayse barbara beatriz ben benjamin bernard beth betty bob boris brandon brenda brian bruce bruno camille
    carl carla carlos carmen carol caroline catherine charles chiara chloe chris christian christina christine
    christopher claire clara claudia craig cynthia dan daniel daniela dave david deborah deepak dennis diana diane diego
    dieter dmitri donald donna dorothy douglas edward elena eli elif elisa elizabeth ella ellen emil emily emma eric
    erik erin ethan eva eve evelyn fatima fatma felix fernando fiona francesca francesco francisco francois frank fred
    gabriel gary george gerald giovanni giulia giuseppe greg gregory greta hana hannah hans harold harry hassan heather
    heidi helen helena henry hiroshi hugo hussein ian ibrahim igor ines ingrid irene irina isaac isabel isabella ivan
    jack jacob jacques james jana jane janet jason javier jean jeffrey jennifer jens jeremy jerry jessica jim joan
    joanna joao joe johan johanna john jonas jonathan jorge jose joseph joshua joyce juan judith judy julia julian julie
    jurgen justin karen karim karin karl katarzyna kate katherine kathleen keith kelly kenji kenneth kevin kimberly
    klaus krzysztof kwame kyle lars laura lauren layla lea leila lena leo liam linda lisa louis louise luca lucas lucia
    lucy luis lukas luke manuel marc marco marek margaret maria marie mario mark marta martha martin mary mateo matteo
    matthew maya megan mehmet mei melissa mia michael michel michelle miguel mike mohamed mohammad mohammed monica
    muhammad mustafa nadia nancy natalia natalie nathan neha nicholas nicolas nicole nils nina noah nora olga oliver
    olivia omar oscar pablo pamela paolo patricia patrick paul paula pavel pedro peter petra philip pierre piotr pooja
    priya rachel rafael rahul raj rajesh ravi raymond rebecca ricardo richard robert roberto roger ronald rosa ruth ryan
    sabine sam samantha samuel sandra sanjay sara sarah scott sean sebastian sergei sharon shirley simon sofia sophia
    sophie stefan stephanie stephen steve steven sunil susan sven takashi tatiana teresa thomas tim timothy tina tom
    tomas tyler uma ursula valentina vera victor vikram vincent vladimir walter wei wendy william wolfgang yara yuki
    yusuf zachary zainab zoe
"""
_SURNAMES = """
    adams allen alvarez anderson andersson bailey becker bennett bianchi campbell carter chen choi clark cohen collins
    costa davies davis demir diaz dubois dupont edwards evans fernandez ferrari ferreira fischer garcia gomez gonzalez
    gupta haddad hansen harris hernandez hoffmann huang huber hughes ito ivanov jansen jensen johansson johnson jones
    kaya keller khan kim kowalski kumar larsen lee lewis liu lopez martinez meier meyer miller mitchell moore moreau
    morris mueller muller murphy nakamura nguyen nielsen novak nowak okafor oliveira olsen parker patel pereira perez
    petrov phillips ramirez roberts robinson rodriguez rossi russo sanchez sato schmid schmidt schneider schulz sharma
    silva singh smith stewart suzuki takahashi tanaka taylor thompson torres tran turner wagner walker wang watanabe
    weber williams wilson wright wu yamamoto yang yilmaz zhang zhao
"""
_NAMES = frozenset(_GIVEN_NAMES.split()) | frozenset(_SURNAMES.split())
_TITLES = frozenset({"mr", "mrs", "ms", "miss", "dr", "prof", "herr", "frau", "mme"})
#: Chinese, Japanese and Korean names start with the surname, and need no space after it.
_EAST_ASIAN_NAME = re.compile(
    "([王李张張刘劉陈陳杨楊黄黃赵趙吴吳周徐孙孫马馬朱胡郭何林罗羅김이박최정강조윤장임]"
    "|佐藤|鈴木|高橋|田中|伊藤|渡辺|山本|中村|小林|加藤|吉田|山田)"
    r"\s?[\u3040-\u9fff\uac00-\ud7af]{1,3}"
)
_RUSSIAN_SURNAME = re.compile(r"[а-я]{2,}(ов|ев|ин|ова|ева|ина|вич|вна|енко)")
#: A text with more words is not a name, even if it contains one.
MAX_NAME_TOKENS = 5


def has_common_name(text: str) -> bool:
    """Return whether `text` is short and contains a common personal name, or a title and a name.

    >>> [has_common_name(text) for text in ("MÜLLER, Jo", "anna.k", "Dr. Xi", "Costa", "New York")]
    [True, True, True, True, False]
    """
    if _EAST_ASIAN_NAME.fullmatch(text):
        return True
    decomposed = unicodedata.normalize("NFKD", text.casefold())
    base_characters = itertools.filterfalse(unicodedata.combining, decomposed)
    unaccented = "".join(base_characters)
    tokens = re.findall(r"[^\W\d_]+", unaccented)
    if not 0 < len(tokens) <= MAX_NAME_TOKENS:
        return False
    if len(tokens) > 1:
        has_title = tokens[0] in _TITLES
        if has_title or any(map(_RUSSIAN_SURNAME.fullmatch, tokens)):
            return True
    return not _NAMES.isdisjoint(tokens)
